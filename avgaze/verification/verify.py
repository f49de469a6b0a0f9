"""`avgaze verify`: runs all checks on a workspace, and finds the results that problems affect."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from pathlib import PurePosixPath

from avgaze.core.errors import AvgazeError
from avgaze.core.versions import get_package_versions
from avgaze.core.workspace import Workspace
from avgaze.lineage.builder import GraphBuilder
from avgaze.lineage.graph import LineageGraph
from avgaze.lineage.manifest_index import ManifestRef
from avgaze.lineage.relative_paths import RELATIVE_WORKSPACE, format_receipt_path
from avgaze.verification.hash_pool import HashPool
from avgaze.verification.result import VerificationFinding, VerificationResult

_MAX_HASH_THREADS = 16
_REPORT_PATH = RELATIVE_WORKSPACE.get_report_path("index.html").as_posix()
_DELETE_LEFTOVERS_FIX = (
    "delete the leftover runs that it affects; params.yaml no longer defines them"
)


def verify_workspace(workspace: Workspace, *, workers: int | None = None) -> VerificationResult:
    """Return the problems and notes of `workspace`, hashing `workers` files at a time."""
    builder, result = GraphBuilder(workspace, show_real_names=False), VerificationResult()
    executor = ThreadPoolExecutor(workers or min(os.cpu_count() or 1, _MAX_HASH_THREADS))
    try:
        hash_pool = HashPool(executor)
        for record in builder.records.values():
            for path in record.outputs:
                hash_pool.submit_sha256(workspace.root / path)
        _run_checks(workspace, builder, hash_pool, result)
    finally:
        executor.shutdown(cancel_futures=True)
    result.n_files, result.n_bytes = hash_pool.file_count, hash_pool.byte_count
    return result


def _run_checks(
    workspace: Workspace, builder: GraphBuilder, hash_pool: HashPool, result: VerificationResult
) -> None:
    # These imports take half a second, which overlaps with the hashing.
    from avgaze.config.params import load_params
    from avgaze.lineage.settings_diff import list_expected_manifests, select_configured_results
    from avgaze.verification.alignment import check_alignment
    from avgaze.verification.dvc_lock import DvcLock
    from avgaze.verification.leakage import check_leaks
    from avgaze.verification.outputs import OutputCheck
    from avgaze.verification.sources import SourceCheck
    from avgaze.verification.staleness import StalenessCheck

    params, lock, graph = load_params(workspace), DvcLock(workspace), builder.build_graph()
    outputs = OutputCheck(workspace, builder.records, lock, hash_pool, result)
    outputs.check_manifests()
    sources = SourceCheck(workspace, builder, hash_pool, result)
    check_leaks(workspace, builder.records, result)
    _check_tool_versions(graph, result)
    hash_pool.wait_for_digests()
    sources.compare_digests()
    outputs.check_files()
    StalenessCheck(workspace, params, builder.records, lock, result).check_stages()
    check_alignment(builder.records, graph, result)  # Last, so that it hides no stale result.
    expected_paths = {ref.path for ref in list_expected_manifests(params)}
    expected_paths |= {
        node.path for node in select_configured_results(graph, params).nodes.values() if node.path
    }
    report_paths = [_REPORT_PATH] if (workspace.root / _REPORT_PATH).exists() else []
    result.faults = [
        _add_affected_paths(graph, problem, expected_paths, report_paths)
        for problem in result.faults
    ]


def _check_tool_versions(graph: LineageGraph, result: VerificationResult) -> None:
    from avgaze.preprocessing.media.ffmpeg_process import get_ffmpeg_version

    recorded_versions = {
        (tool, str(version))
        for node in graph.nodes.values()
        if node.state == "current" and isinstance(tools := node.facts.get("tools"), dict)
        for tool, version in tools.items()
    }
    for tool, version in sorted(recorded_versions):
        installed = "no version"
        with suppress(AvgazeError, PackageNotFoundError):
            is_ffmpeg = tool == "ffmpeg"
            installed = (
                get_ffmpeg_version()
                if is_ffmpeg
                else get_package_versions(tool).get(tool, "no version")
            )
        if installed != version:
            result.add_note(
                "tools", tool, f"results were made with {version}, but {installed} is installed"
            )


def _add_affected_paths(
    graph: LineageGraph,
    problem: VerificationFinding,
    expected_paths: set[str],
    report_paths: list[str],
) -> VerificationFinding:
    """Return `problem` with the results that were made from its file.

    `expected_paths` are the results that params.yaml still needs; only those affect the report.
    """
    path = problem.path
    if path == format_receipt_path(dataset := PurePosixPath(path).stem):
        path = ManifestRef("shards", dataset).directory
    origin_nodes = [
        node
        for node in graph.nodes.values()
        if path in node.files or f"{node.path}/".startswith(f"{path}/")
    ]
    descendants = graph.select_descendants(*origin_nodes).nodes.values()
    origin_paths = {node.path for node in origin_nodes} if path == problem.path else set()
    affected_paths = [
        node.path
        for node in descendants
        if node.path and node.state == "current" and node.path not in origin_paths
    ]
    if any(node.path in expected_paths for node in origin_nodes):
        return replace(problem, affects=(*affected_paths, *report_paths))
    is_deleted_input = problem.code == "missing" and affected_paths
    return replace(
        problem,
        affects=tuple(affected_paths),
        fix=_DELETE_LEFTOVERS_FIX if is_deleted_input else problem.fix,
    )
