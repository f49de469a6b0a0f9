"""Every reader either accepts a mutated file and returns valid data, or raises `AvgazeError`.

To debug a failure, call `read_input(reader, seed, directory)`, which leaves the files in place.
"""

import sys
from contextlib import closing, suppress

import pytest

from avgaze.core.errors import AvgazeError
from tests.support.fuzzing.runner import ACCEPTED, REJECTED, get_outcome, iter_results, read_input
from tests.support.fuzzing.targets import FUZZ_TARGETS

SEED_COUNTS, DEFAULT_SEED_COUNT = {"checkpoints": 8, "videos": 6, "settings": 20}, 50
STRESS_CPU_S = 600


@pytest.mark.parametrize("reader", FUZZ_TARGETS)
def test_reader_accepts_or_rejects_first_seeds(tmp_path, reader):
    seed_count, accepted_count = SEED_COUNTS.get(reader, DEFAULT_SEED_COUNT), 0
    for seed in range(seed_count):
        with suppress(AvgazeError):
            read_input(reader, seed, tmp_path / str(seed))
            accepted_count += 1
    assert 0 < accepted_count < seed_count


@pytest.mark.stress
@pytest.mark.parametrize("reader", FUZZ_TARGETS)
def test_reader_has_no_defect_in_long_fuzzing_run(reader):
    cpu_s, first_seeds = 0.0, {}
    with closing(iter_results(reader, range(sys.maxsize))) as results:
        while cpu_s < STRESS_CPU_S:
            result = next(results)
            first_seeds.setdefault(result.outcome, result.seed)
            cpu_s += result.cpu_s
    assert first_seeds.keys() == {ACCEPTED, REJECTED}, first_seeds


def test_fuzzer_is_deterministic_across_processes():
    expected = [get_outcome("archives", seed) for seed in range(30)]
    assert [result.outcome for result in iter_results("archives", range(30))] == expected


def test_fuzzer_distinguishes_defect_from_rejection(monkeypatch):
    target = FUZZ_TARGETS["diem"]
    monkeypatch.setitem(FUZZ_TARGETS, "diem", target._replace(read=lambda _: 1))
    assert "intact gaze lines were not counted" in get_outcome("diem", 0)
    monkeypatch.setitem(FUZZ_TARGETS, "diem", target._replace(read=lambda _: [][0]))
    assert get_outcome("diem", 0).startswith("IndexError")


@pytest.mark.parametrize("seed", [20_110, 23_264], ids=["NumPy crash", "PyTorch warning"])
def test_weights_reader_neither_crashes_nor_warns_on_corrupt_pickle(seed):
    assert get_outcome("checkpoints", seed) in (ACCEPTED, REJECTED)
