"""Selection of the subgraph that answers one `avgaze lineage` query."""

from dataclasses import replace

from avgaze.core.errors import AvgazeError
from avgaze.lineage.graph import LineageGraph, LineageNode
from avgaze.lineage.source_files import annotate_sources
from avgaze.lineage.target_resolution import LineageTarget, select_row_lineage


def trace_lineage(
    target: LineageTarget, *, forward: bool, row: str | None, video: str | None, frame: int | None
) -> tuple[LineageGraph, LineageNode]:
    """Return the subgraph for `target` and its root node.

    If `target` is the shard or source file of one video, only that video is traced.
    """
    root, full_graph = target.node, target.graph
    if row is not None:
        graph = select_row_lineage(target, row)
    else:
        graph = (
            full_graph.select_descendants(root) if forward else full_graph.select_ancestors(root)
        )
    if video := video or _infer_video(target):
        from avgaze.lineage.video_trace import trace_video

        # Only shards list video files, so a forward trace needs the ancestors too.
        context_graph = (
            full_graph.select_nodes({*graph.nodes, *full_graph.select_ancestors(root).nodes})
            if forward
            else graph
        )
        graph = trace_video(target.builder, context_graph, root, video, frame).select_nodes(
            graph.nodes
        )
    elif frame is not None:
        actual = f"--frame {frame} without --video"
        raise AvgazeError(
            "--frame", "the video that contains the frame", actual, "add --video NAME"
        )
    graph = annotate_sources(target.builder, graph)
    root = graph.nodes[root.id]
    if target.file:
        file = {"path": target.file, "sha256": root.files[target.file]}
        root = replace(root, facts={"file": file} | root.facts)
    return graph.replace_nodes(root), root


def _infer_video(target: LineageTarget) -> str | None:
    """Return `dataset/video` if `target` is the shard or the source file of exactly one video."""
    node, builder = target.node, target.builder
    if target.file and target.file.endswith(".tar"):
        from avgaze.lineage.video_trace import find_video_of_shard

        video = find_video_of_shard(builder.manifests[node.id], target.file)
        ancestors = target.graph.select_ancestors(node).list_nodes("shards")
        has_shards_manifest = any(map(builder.get_shards_manifest, ancestors))
        return f"{node.label}/{video}" if video and has_shards_manifest else None
    if node.kind != "source":
        return None
    videos = {
        f"{shards.label}/{video}"
        for shards in target.graph.get_children(node)
        if (manifest := builder.get_shards_manifest(shards))
        for video, file in manifest["video_files"].items()
        if file == node.label
    }
    return videos.pop() if len(videos) == 1 else None
