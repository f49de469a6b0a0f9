import numpy as np
import pytest

from avgaze.artifacts.array_cache import ArrayCache


def compute_fields():
    return {"times": np.arange(6, dtype=np.float32)[::2], "rate": 0.1, "gap": None}


def fail_computation():
    pytest.fail("expected a cached result")


def test_array_cache_returns_stored_arrays_and_values(tmp_path):
    ArrayCache(tmp_path).get_or_compute("key", compute_fields)
    fields = ArrayCache(tmp_path).get_or_compute("key", fail_computation)
    assert (fields["rate"], fields["gap"]) == (0.1, None)
    np.testing.assert_array_equal(fields["times"], np.float32([0, 2, 4]), strict=True)


@pytest.mark.parametrize("corruption", ["empty", "truncated", "changed value", "another key"])
def test_array_cache_recomputes_corrupt_entry(tmp_path, corruption):
    cache = ArrayCache(tmp_path / "cache")
    cache.get_or_compute("key", compute_fields)
    ArrayCache(tmp_path / "other").get_or_compute("other key", lambda: {"rate": 0.2})
    (path,), (other_path,) = (tmp_path / "cache").iterdir(), (tmp_path / "other").iterdir()
    content = path.read_bytes()
    corrupt_contents = {
        "empty": b"",
        "truncated": content[:-4],
        "changed value": content.replace(b"0.1", b"0.2"),
        "another key": other_path.read_bytes(),
    }
    path.write_bytes(corrupt_contents[corruption])
    assert cache.get_or_compute("key", compute_fields)["rate"] == 0.1
    assert path.read_bytes() == content


def test_array_cache_returns_result_that_it_cannot_store(tmp_path):
    (tmp_path / "file").touch()
    cache = ArrayCache(tmp_path / "file" / "cache")
    assert cache.get_or_compute("key", compute_fields)["rate"] == 0.1
    cache.remove_unused_entries()


def test_array_cache_removes_only_unused_entries(tmp_path):
    for key in ("read", "retained", "unused"):
        ArrayCache(tmp_path).get_or_compute(key, compute_fields)
    cache = ArrayCache(tmp_path)
    cache.get_or_compute("read", fail_computation)
    cache.retain_entry("retained")
    cache.remove_unused_entries()
    assert len(list(tmp_path.iterdir())) == 2
    for key in ("read", "retained"):
        cache.get_or_compute(key, fail_computation)
