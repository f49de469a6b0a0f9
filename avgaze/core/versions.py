"""The versions of avgaze and its libraries, as manifests record them."""

import tomllib
from functools import cache

from avgaze.core.workspace import PACKAGE_DIRECTORY

OPENCV_DISTRIBUTION = "opencv-contrib-python-headless"


def get_package_versions(*names: str) -> dict[str, str]:
    """Return the version of each distribution in `names`, by its name."""
    return dict(map(_get_package_version, names))


@cache  # Each call parses the distribution's metadata.
def _get_package_version(name: str) -> tuple[str, str]:
    from importlib import metadata

    if name == "avgaze" and (version := _read_checkout_version()):
        return name, version
    try:
        return name, metadata.version(name)
    except metadata.PackageNotFoundError:
        if name != OPENCV_DISTRIBUTION:
            raise
    # GPU images ship other builds of OpenCV, which are sufficient for training.
    import cv2

    return metadata.packages_distributions().get("cv2", ["opencv"])[0], cv2.__version__


def _read_checkout_version() -> str | None:
    """Read pyproject.toml, because a checkout on PYTHONPATH has no installed metadata."""
    path = PACKAGE_DIRECTORY.parent / "pyproject.toml"
    project = tomllib.loads(path.read_text("utf-8")).get("project", {}) if path.is_file() else {}
    return str(project["version"]) if project.get("name") == "avgaze" else None
