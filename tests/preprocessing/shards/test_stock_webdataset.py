"""Reading the shards with stock webdataset. This module imports nothing from avgaze."""

import hashlib
import io
import json
import wave

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset

# webdataset leaves closing its files to the garbage collector.
pytestmark = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.slow,
]


def read_samples(directory, shards):
    urls = [str(directory / shard) for shard in shards]
    return list(webdataset.WebDataset(urls, shardshuffle=False).decode("rgb8"))


@pytest.fixture
def data_directory(ingested_once):
    return ingested_once.root / "data"


def test_role_list_yields_frames_audio_and_gaze(data_directory):
    directory = data_directory / "shards" / "tiny"
    samples = read_samples(directory, (directory / "fold-1-test.txt").read_text().split())
    sample_starts = [(sample["json"]["video"], sample["json"]["first_frame"]) for sample in samples]
    assert sample_starts == [("scene004", 0), ("scene004", 32), ("scene005", 0), ("scene005", 32)]
    table = pq.read_table(directory / "fixations.parquet").to_pylist()
    for sample, n_frames in zip(samples, [32, 8, 32, 8], strict=True):
        metadata = sample["json"]
        frames = range(metadata["first_frame"], metadata["first_frame"] + n_frames)
        assert metadata["frame_times"] == pytest.approx(np.array(frames) / 25)
        images = [sample[f"{n:03d}.jpg"] for n in range(n_frames)]
        assert np.shape(images) == (n_frames, 192, 256, 3)
        with wave.open(io.BytesIO(sample["wav"])) as wav:
            assert wav.getparams()[:4] == (1, 2, 22_050, n_frames * 882)
        assert sample["fixations.npy"].tolist() == [
            (row["frame"], row["observer"], row["x"], row["y"])
            for row in table
            if row["video"] == metadata["video"] and row["frame"] in frames
        ]


def test_flow_shards_have_same_keys_as_frame_shards(data_directory):
    shards = sorted(path.name for path in (data_directory / "shards" / "tiny").glob("*.tar"))
    frames, flow = (
        read_samples(data_directory / kind / "tiny", shards) for kind in ("shards", "flow")
    )
    assert [sample["__key__"] for sample in flow] == [sample["__key__"] for sample in frames]
    assert flow[0]["flow031.png"].shape == (2 * 48, 64, 3)


@pytest.mark.parametrize("kind", ["shards", "flow"])
def test_manifest_has_every_file_digest_and_no_absolute_path(data_directory, kind):
    directory = data_directory / kind / "tiny"
    text = (directory / "manifest.json").read_text()
    assert json.loads(text)["outputs"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.iterdir()
        if path.name != "manifest.json"
    }
    assert json.loads(text)["simulated"] is True
    assert str(data_directory.parent) not in text
