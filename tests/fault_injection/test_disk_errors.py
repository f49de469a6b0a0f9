"""Commands on a full disk, on a read-only disk, and without file permissions."""

import os
import random
import re
import sys

import pytest

from avgaze.filesystem.hashing import hash_directory
from tests.support.faults.disk import COMMANDS, DiskCase, can_mount, run_cases
from tests.support.workspaces import run_command

FREE_KB = (0, 4, 12, 24, 48, 100, 200, 400, 800)
EXPECTED_REASONS = {
    "full disk": "disk is full|of free disk space",
    "full TMPDIR": "disk is full|of free disk space",
    "file size limit": "file size limit",
    "read-only": "is read-only",
    "read-only outputs": "is read-only",
}


def count_clean_failures(directory, cases):
    """Assert that each command succeeds, or reports the fault and changes nothing."""
    results, problems = run_cases(directory, cases), []
    for case, result in zip(cases, results, strict=True):
        subject, reason = re.escape(result.faulty_directory), EXPECTED_REASONS[case.fault]
        is_reported = re.search(rf"error: {subject}.*\n(.*\n)?.*({reason})", result.output)
        is_clear = "Traceback" not in result.output and (result.succeeded or is_reported)
        if not is_clear or result.unexpected_changes:
            problems.append(f"{case} changed {result.unexpected_changes}:\n{result.output}")
    assert not problems, "\n".join(problems)
    return sum(not result.succeeded for result in results)


def test_commands_fail_cleanly_under_sampled_disk_faults(tmp_path):
    rng, has_mounts = random.Random(0), can_mount()
    fault = "full disk" if has_mounts else "file size limit"
    cases = [DiskCase(fault, command, rng.choice(FREE_KB[:6])) for command in COMMANDS]
    if has_mounts:
        cases += [DiskCase("read-only", command) for command in COMMANDS[1::3]]
        cases += [DiskCase("read-only outputs", command) for command in COMMANDS[::4]]
    assert count_clean_failures(tmp_path, cases) >= len(cases) // 2


@pytest.mark.stress
@pytest.mark.parametrize(
    ("fault", "free_sizes_kb"),
    [
        ("full disk", FREE_KB),
        ("full TMPDIR", (4, 24)),
        ("file size limit", FREE_KB[::3]),
        ("read-only", (0,)),
        ("read-only outputs", (0,)),
    ],
)
def test_commands_fail_cleanly_under_disk_fault(tmp_path, fault, free_sizes_kb):
    if fault != "file size limit" and not can_mount():
        pytest.skip("needs a private mount namespace")
    cases = [DiskCase(fault, command, size) for command in COMMANDS for size in free_sizes_kb]
    assert count_clean_failures(tmp_path, cases) >= 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs setpriv")
def test_preview_works_in_read_only_workspace_only_with_other_output(ingested, tmp_path):
    as_user = () if os.geteuid() else ("setpriv", "--bounding-set=-dac_override")
    before = hash_directory(ingested.root)
    run_command(tmp_path, "chmod", "-R", "a-w", ingested.root)
    try:
        command = (*as_user, "avgaze", "preview", "tiny", "scene001")
        error_output = run_command(ingested.root, *command, expect_success=False)
        run_command(ingested.root, *command, "--out", tmp_path / "elsewhere")
    finally:
        run_command(tmp_path, "chmod", "-R", "u+w", ingested.root)
    assert f"{ingested.root / 'data'}\n" in error_output and "read-only" in error_output
    assert hash_directory(ingested.root) == before
