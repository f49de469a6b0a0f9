"""Validation of manifests against their schemas."""

import json
import pickle

import pytest

from avgaze.artifacts.manifest import read_json_if_valid, read_manifest, write_manifest
from avgaze.artifacts.schemas import ManifestValidationError, RunManifest, WeightsManifest
from avgaze.core.errors import AvgazeError

FIELDS = {"origin": {"name": "soundnet", "is_the_papers": True}, "outputs": {"weights": "0" * 64}}


def write_and_read(path, schema=WeightsManifest, kind="weights", **fields):
    write_manifest(path, kind, **fields)
    return read_manifest(path, schema, producer_command="avgaze weights soundnet")


@pytest.mark.parametrize("schema", [WeightsManifest, None])
def test_read_manifest_keeps_unknown_keys_and_their_order(tmp_path, schema):
    path, origin = tmp_path / "manifest.json", {"later": [1], **FIELDS["origin"]}
    manifest = write_and_read(path, schema, newer=1.0, **FIELDS | {"origin": origin})
    assert json.dumps(manifest, indent=2) + "\n" == path.read_text()


@pytest.mark.parametrize(
    ("fields", "key", "actual"),
    [
        ({"origin": {"name": 7, "is_the_papers": True}}, "origin.name", "7"),
        ({"origin": {"name": "a", "is_the_papers": "yes"}}, "origin.is_the_papers", '"yes"'),
        ({"origin": {"name": "a"}}, "origin.is_the_papers", "only the keys name"),
        ({"outputs": None}, "outputs", "null"),
    ],
)
def test_read_manifest_names_the_file_key_and_invalid_value(tmp_path, fields, key, actual):
    path = tmp_path / "manifest.json"
    with pytest.raises(ManifestValidationError) as caught:
        write_and_read(path, **FIELDS | fields)
    error = pickle.loads(pickle.dumps(caught.value))  # As a worker process returns it.
    assert (error.subject, error.key, error.actual) == (str(path), key, actual)
    assert f"`{key}`" in error.expected
    assert "avgaze weights soundnet" in error.fix


def test_read_manifest_rejects_a_different_kind(tmp_path):
    with pytest.raises(ManifestValidationError) as caught:
        write_and_read(tmp_path / "manifest.json", RunManifest, **FIELDS)
    assert (caught.value.key, caught.value.actual) == ("kind", '"weights"')


def test_read_manifest_suggests_upgrading_for_an_unknown_kind(tmp_path):
    with pytest.raises(AvgazeError) as caught:
        write_and_read(tmp_path / "manifest.json", None, "embedding")
    assert (caught.value.actual, caught.value.fix) == ("'embedding'", "upgrade avgaze")


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff", b"[]", b"{}", b"[" * 100_000], ids=range(6)
)
def test_read_json_if_valid_returns_none_for_an_unusable_file(tmp_path, content):
    if content is not None:
        (tmp_path / "manifest.json").write_bytes(content)
    assert read_json_if_valid(tmp_path / "manifest.json", WeightsManifest) is None
