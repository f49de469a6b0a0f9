"""Masking of file names that may identify observers."""

import pytest

from avgaze.artifacts.anonymization import anonymize_manifest


@pytest.mark.parametrize(
    ("files", "expected_names"),
    [
        ({"a": "videos/Cy Larch/a.mp4", "b": "videos/b.mp4"}, ["videos/.../a.mp4", "videos/b.mp4"]),
        ({"a": "Cy Larch/day 1/a.mp4"}, [".../a.mp4"]),
        ({"a": "a/world.mp4", "b": "b/world.mp4"}, [f"sha256:{c * 16}.mp4" for c in "ab"]),
    ],
)
def test_anonymize_manifest_masks_directories_and_keeps_videos_distinct(files, expected_names):
    inputs = {file: video * 64 for video, file in files.items()}
    declaration = {"downloads": [], "upstream": None, "simulation": None}
    manifest = {"declaration": declaration, "inputs": inputs, "video_files": files, "videos": {}}
    assert list(anonymize_manifest(manifest)["inputs"]) == expected_names
    assert anonymize_manifest(anonymize_manifest(manifest)) == anonymize_manifest(manifest)
