"""Reading tables one video at a time, compared with reading the whole table."""

import pickle

import numpy as np
import polars as pl
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.shards import reader
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.training.scoring import protocols as protocol
from tests.support.media import write_test_video
from tests.support.workspaces import USER_DECLARATION, create_workspace, run_ingest

pytestmark = pytest.mark.slow

# A row group's video is identified by its statistics, which some writers truncate.
POINT_COUNTS = {"a": 400, "b" * 200: 60, "unseen": 0, "é 映画.1" * 15: 40}


@pytest.fixture(scope="module", params=[7, 2**20], ids=["frames across groups", "one group"])
def lab(tmp_path_factory, request):
    workspace = create_workspace(tmp_path_factory.mktemp("lab"), "", lab=USER_DECLARATION)
    random, rows = np.random.default_rng(0), ["video,observer,frame,x,y", "unseen,0,0,-5,-5"]
    for video, point_count in POINT_COUNTS.items():
        write_test_video(workspace.get_raw_directory("lab") / f"{video}.mp4", 12)
        for observer, frame in enumerate(random.choice([1, 2, 3, 7, 9], point_count)):
            rows.append(f"{video},{observer},{frame},{random.random() * 60},{random.random() * 60}")
    (workspace.get_raw_directory("lab") / "gaze.csv").write_text("\n".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("avgaze.preprocessing.shards.writer._ROWS_PER_GROUP", request.param)
        return run_ingest(workspace, "lab")


@pytest.mark.parametrize("video", POINT_COUNTS)
def test_read_points_matches_table_rows(lab, video):
    rows = pl.read_parquet(lab.directory / "fixations.parquet").filter(video=video)
    assert lab.count_points(video) == rows.height == POINT_COUNTS[video]
    assert lab.read_observers(video).tolist() == rows["observer"].to_list()
    assert lab.find_frames_with_gaze(video).tolist() == sorted(set(rows["frame"]))
    for frame in range(12):
        expected = rows.filter(frame=frame).select("x", "y").to_numpy()
        assert lab.read_points(video, frame).tolist() == expected.tolist()
    assert lab.index[video]["frame"].tolist() == list(range(12))


@pytest.mark.parametrize("video", POINT_COUNTS)
def test_negative_points_match_reference_sample(lab, video, monkeypatch):
    monkeypatch.setattr(protocol, "_NEGATIVE_COUNT", 50)
    monkeypatch.setattr(protocol, "_VIDEOS_PER_SAMPLING_PASS", 3)
    protocol._sample_negative_points.cache_clear()
    actual = protocol._get_negative_points(lab, video)
    protocol._sample_negative_points.cache_clear()
    random, fraction = np.random.default_rng(0), 50 / (500 - POINT_COUNTS[video])
    others = (lab.read_points(other) for other in POINT_COUNTS if other != video)
    expected = [random.choice(p, int(np.ceil(fraction * len(p))), replace=False) for p in others]
    assert actual.tolist() == np.concatenate(expected).tolist()


def test_table_is_hashed_once_and_again_after_replacement(ingested, monkeypatch):
    dataset = StoredDataset(ingested.get_shard_directory("tiny"))
    hashed, hash_file = [], reader.hash_file
    monkeypatch.setattr(
        reader, "hash_file", lambda path: hashed.append(path.name) or hash_file(path)
    )
    for _ in range(2):
        dataset = pickle.loads(pickle.dumps(dataset))
        assert len(dataset.read_points("scene001", 3)) and len(dataset.read_observers("scene002"))
    assert hashed == ["fixations.parquet"]
    (dataset.directory / "index.parquet").replace(dataset.directory / "fixations.parquet")
    assert len(dataset.read_point_frames("scene003")) > 40
    with pytest.raises(AvgazeError, match=r"fixations\.parquet"):
        pickle.loads(pickle.dumps(dataset)).read_points("scene004")
