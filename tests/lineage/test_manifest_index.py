"""The mapping between manifests' paths and the results that they identify."""

import pytest

from avgaze.core.run_id import RunId
from avgaze.lineage.manifest_index import ManifestRef


@pytest.mark.parametrize(
    ("kind", "subject", "path", "stage"),
    [
        ("shards", "lab", "data/shards/lab/manifest.json", "ingest-lab"),
        ("table", "a.b", "reports/tables/a.b.json", "table-a.b"),
        (
            "run",
            RunId("x-seed-1", 2),
            "runs/x-seed-1/fold-2/manifest.json",
            "train-x-seed-1-fold-2",
        ),
        (
            "evaluation",
            RunId("x", 1, 0),
            "runs/x/fold-1-seed-0/evaluation.json",
            "evaluate-x-fold-1-seed-0",
        ),
    ],
)
def test_manifest_ref_converts_to_and_from_its_path(kind, subject, path, stage):
    ref = ManifestRef(kind, subject)
    assert (ref.path, ref.stage) == (path, stage)
    assert ManifestRef.from_path(kind, path) == ref


@pytest.mark.parametrize("directory", ["runs/x/fold-1 copy", "runs/x/fold-01", "../runs/x/fold-1"])
def test_manifest_ref_rejects_a_path_that_no_stage_writes(directory):
    assert ManifestRef.from_path("run", f"{directory}/manifest.json") is None
