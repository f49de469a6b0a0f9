"""Tracing of one video, or one frame, through the lineage graph."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from avgaze.artifacts.schemas import AnyShardsManifest
from avgaze.core.errors import AvgazeError, make_unknown_name_error
from avgaze.lineage.builder import GraphBuilder
from avgaze.lineage.graph import LineageGraph, LineageNode
from avgaze.lineage.manifest_index import ResultManifest
from avgaze.lineage.node_attributes import drop_empty_values
from avgaze.lineage.output_files import read_csv_columns
from avgaze.preprocessing.shards.writer import sanitize_name

_BATCH_ROW_COUNT = 2**14


def find_video_of_shard(manifest: ResultManifest, shard: str) -> str | None:
    """Return the video in `manifest` that the tar file `shard` contains, if any."""
    if manifest["kind"] == "shards" or manifest["kind"] == "flow":
        return next((video for video in manifest["videos"] if _is_shard_of(shard, video)), None)
    return None


def _is_shard_of(path: str, video: str) -> bool:
    return path.endswith(".tar") and Path(path).name.rpartition("-")[0] == sanitize_name(video)


def trace_video(
    builder: GraphBuilder,
    graph: LineageGraph,
    root: LineageNode,
    video_argument: str,
    frame: int | None,
) -> LineageGraph:
    """Return the nodes of `graph` that used one video, with their attributes for that video.

    `video_argument` is a video's name, or `dataset/video`.
    """
    datasets = [
        (node, manifest)
        for node in graph.list_nodes("shards")
        if (manifest := builder.get_shards_manifest(node))
    ]
    videos = {
        (node.label, video): None for node, manifest in datasets for video in manifest["videos"]
    }
    matches = [names for names in videos if video_argument in (names[1], "/".join(names))]
    if not matches:
        raise make_unknown_name_error(
            f"--video, in {root.label}", "video", video_argument, (name for _, name in videos)
        )
    if len(matches) > 1:
        choices = " or ".join(map("/".join, matches))
        actual = f"{len(matches)} videos named {video_argument!r}"
        raise AvgazeError("--video", "a unique video name", actual, f"pass {choices}")
    tracer = _VideoTracer(builder, *matches[0], frame)
    selected_ids = {root.id}
    for node, manifest in datasets:
        if node.label != tracer.dataset or tracer.video not in manifest["videos"]:
            continue
        inputs = tracer.list_inputs(manifest)
        selected_ids |= graph.select_descendants(node).nodes.keys()
        selected_ids |= {source.id for source in graph.get_parents(node) if source.label in inputs}
    graph = graph.select_nodes(selected_ids)
    return graph.replace_nodes(*map(tracer.annotate_node, graph.nodes.values()))


class _VideoTracer:
    def __init__(self, builder: GraphBuilder, dataset: str, video: str, frame: int | None) -> None:
        self.builder, self.dataset, self.video, self.frame = builder, dataset, video, frame

    def list_inputs(self, manifest: AnyShardsManifest) -> set[str]:
        """Return the input files in `manifest`, except those that belong to other videos."""

        def list_video_files(video: str) -> set[str | None]:
            spans = manifest["videos"][video].get("gaze_sources", ())
            return {manifest["video_files"].get(video), *(span["file"] for span in spans)}

        video_files = list_video_files(self.video)
        all_video_files = {file for video in manifest["videos"] for file in list_video_files(video)}
        candidates = manifest["inputs"].keys() - (all_video_files - video_files)
        downloaded_files = {download["file"] for download in manifest["declaration"]["downloads"]}
        if len(candidates - video_files - downloaded_files) < 2 or not self.builder.workspace:
            return set(candidates)
        # Audio, maps and gaze can also be stored in one file for each video.
        from avgaze.config.declaration_loader import load_declaration
        from avgaze.preprocessing.sources.layout import SourceLayout

        variant = manifest["declaration"].get("variant")
        try:
            layout = SourceLayout(load_declaration(self.builder.workspace, self.dataset, variant))
        except AvgazeError:
            return set(candidates)
        path_matches = {
            candidate: layout.match_path(candidate.replace("{frame}", "1"), layout.patterns)
            for candidate in candidates
        }
        return {
            name
            for name, path_match in path_matches.items()
            if not path_match or path_match.video in ("", self.video)
        }

    def annotate_node(self, node: LineageNode) -> LineageNode:
        describe = {
            "shards": self._describe_in_shards,
            "flow": self._describe_in_flow,
            "run": self._describe_in_run,
            "evaluation": self._describe_in_evaluation,
        }.get(node.kind)
        if not describe or not self.builder.manifests.get(node.id):
            return node
        attributes = {
            key: value for key, value in node.facts.items() if key not in ("train", "val", "scores")
        }
        return replace(node, facts=attributes | drop_empty_values(describe(node)))

    def _describe_in_shards(self, node: LineageNode) -> dict[str, Any]:
        manifest = self.builder.get_shards_manifest(node)
        if not manifest or (entry := manifest["videos"].get(self.video)) is None:
            return {}
        frame_count = entry.get("frames", {}).get("decoded")
        if self.frame is not None and frame_count is not None and self.frame >= frame_count:
            expected = f"a frame of {self.video}, from 0 to {frame_count - 1}"
            raise AvgazeError("--frame", expected, str(self.frame), "pass a frame in that range")
        splits = self._read_video_rows(node, "splits.parquet")
        points = self._read_frame_rows(node, "fixations.parquet")
        point_columns = ("observer", "x", "y") if self.builder.show_real_names else ("x", "y")
        frame_location = self._locate_frame(node)
        return {
            "video": {"name": self.video, "frames": frame_count, "sound": entry.get("sound")},
            "picture_from": manifest["video_files"].get(self.video),
            "roles": {f"fold {row['fold']}": row["role"] for row in splits},
            "stored_in": self._list_shard_files(node),
            "gaze_rows": entry.get("gaze_rows"),
            "gaze_from": entry.get("gaze_sources"),
            "frame": frame_location and frame_location | {"gaze_points": len(points)},
            "gaze_points": [{key: point[key] for key in point_columns} for point in points],
        }

    def _describe_in_flow(self, node: LineageNode) -> dict[str, Any]:
        return {"stored_in": self._list_shard_files(node), "frame": self._locate_frame(node)}

    def _describe_in_run(self, node: LineageNode) -> dict[str, Any]:
        roles = {"train": "trained on", "val": "validated on"}
        uses = [
            description
            for role, description in roles.items()
            if self.video in node.facts.get(role, {}).get(self.dataset, ())
        ]
        return {"video": f"{self.video} was {' and '.join(uses) or 'not trained or validated on'}"}

    def _describe_in_evaluation(self, node: LineageNode) -> dict[str, Any]:
        if not (path := self._find_output_file(node, "videos.csv")):
            return {}
        video_key = {"dataset": self.dataset, "video": self.video}
        rows = [
            row for row in read_csv_columns(path, video_key) if video_key.items() <= row.items()
        ]
        if not rows:
            return {"video": f"{self.video} was not scored"}
        frame_rows = [
            frame_row
            for frame_row in self._read_frame_rows(node, "scores.parquet")
            if video_key.items() <= frame_row.items()
        ]

        def parse_scores(row: dict[str, Any]) -> dict[str, float]:
            non_metric_columns = (*video_key, "name", "frame", "constant_prediction")
            defined = (
                (key, value)
                for key, value in drop_empty_values(row).items()
                if key not in non_metric_columns
            )
            return {key: float(value) for key, value in defined if value == value}

        attributes = {"video": f"{self.video} was scored", "video_scores": parse_scores(rows[0])}
        if self.frame is not None:
            attributes["frame_scores"] = (
                parse_scores(frame_rows[0]) if frame_rows else "this frame was not scored"
            )
        return attributes

    def _list_shard_files(self, node: LineageNode) -> list[dict[str, str]]:
        return [
            {"file": path, "sha256": digest}
            for path, digest in node.files.items()
            if _is_shard_of(path, self.video)
        ]

    def _locate_frame(self, node: LineageNode) -> dict[str, Any] | None:
        keys = ("time_s", "shard", "offset", "size")
        for row in self._read_frame_rows(node, "index.parquet"):
            return {"number": self.frame} | {key: row[key] for key in keys if key in row}
        return None

    def _find_output_file(self, node: LineageNode, name: str) -> Path | None:
        """Return the output `name` of `node`, or None unless that version of it is on disk."""
        if not (self.builder.workspace and node.state == "current" and node.path):
            return None
        path = (self.builder.workspace.root / node.path).with_name(name)
        return path if path.is_file() else None

    def _read_frame_rows(self, node: LineageNode, name: str) -> list[dict[str, Any]]:
        return [] if self.frame is None else self._read_video_rows(node, name, frame=self.frame)

    def _read_video_rows(
        self, node: LineageNode, name: str, **values: object
    ) -> list[dict[str, Any]]:
        if not (path := self._find_output_file(node, name)):
            return []
        try:
            file = pq.ParquetFile(path)
            column = file.schema_arrow.get_field_index("video")
            group_statistics = (
                file.metadata.row_group(index).column(column).statistics
                for index in range(file.num_row_groups)
            )
            groups = [
                index
                for index, statistics in enumerate(group_statistics)
                if statistics and statistics.min <= self.video <= statistics.max
            ]
            # A row group of scores can hold a million rows, of many videos.
            batches = file.iter_batches(_BATCH_ROW_COUNT, groups, use_threads=False)
            return [
                row
                for batch in batches
                for row in _filter_rows(batch, {**values, "video": self.video})
            ]
        except (OSError, pa.ArrowException) as error:
            actual = f"a corrupt file ({error})"
            raise AvgazeError(path, "a Parquet table", actual, "run `avgaze verify`") from None


def _filter_rows(rows: pa.RecordBatch, values: dict[str, object]) -> list[dict[str, Any]]:
    for key, value in values.items():
        # `pc.equal` would import pandas where it is installed, which is slow.
        literal = re.sub(r"[%_\\]", r"\\\g<0>", str(value))
        rows = rows.filter(pc.match_like(rows[key].cast(pa.string()), literal))
    return list(rows.to_pylist())
