"""Install the S3 server for the object-storage tests. Run with the environment's Python."""

import shutil

from conda_forge import install_programs

if __name__ == "__main__" and not shutil.which("weed"):
    install_programs("seaweedfs >=4.18,<5", "weed")
