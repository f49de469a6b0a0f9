"""The attributes that a lineage node shows for each kind of manifest."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from avgaze.artifacts.manifest import list_alignment_findings
from avgaze.artifacts.schemas import AnyShardsManifest, WeightsOrigin
from avgaze.core.run_id import RunId
from avgaze.filesystem.hashing import hash_json
from avgaze.lineage.graph import LineageNode
from avgaze.lineage.manifest_index import ManifestRef, ResultManifest
from avgaze.lineage.relative_paths import format_source_path


def make_node_id(kind: str, *identity: object) -> str:
    """Return a deterministic node ID from `kind` and the JSON values in `identity`."""
    return f"{kind}_{hash_json(identity)[:12]}"


def drop_empty_values(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes` without the values that are None or empty."""
    return {key: value for key, value in attributes.items() if value not in (None, "", {}, [], ())}


def get_node_attributes(ref: ManifestRef, manifest: ResultManifest) -> dict[str, Any]:
    """Return the attributes to show for `manifest`, which is stored at `ref`."""
    if manifest["kind"] == "shards":
        attributes = _get_shards_attributes(manifest)
    elif manifest["kind"] == "flow":
        attributes = _select_keys(manifest, "dataset", "simulated", "settings")
    elif manifest["kind"] == "weights":
        attributes = dict(manifest["origin"])
    elif manifest["kind"] == "run":
        attributes = _select_keys(manifest, "experiment", "fold", "simulated", "model")
        if "kept_epoch" in manifest:  # A baseline ignores the training settings.
            attributes |= _select_keys(manifest, "training", "kept_epoch")
        attributes |= _select_keys(manifest["videos"], "train", "val")
        attributes |= _select_keys(manifest, "starting_weights", "model_file", "code")
    elif manifest["kind"] == "evaluation":
        fold = ref.subject.fold if isinstance(ref.subject, RunId) else None
        attributes = {"experiment": ref.name, "fold": fold}
        attributes |= _select_keys(manifest, "protocol", "simulated", "caveat", "videos")
        attributes |= {
            "seen_in_training": manifest["seen_in_training"],
            "scores": manifest["datasets"],
        }
    elif manifest["kind"] == "table":
        settings = dict(manifest["settings"])
        attributes = {"title": settings.pop("title"), "rows": settings.pop("rows")}
        attributes |= {"simulated": manifest["simulated"], "settings": settings}
    else:
        attributes = _select_keys(manifest, "dataset", "fold", "protocol", "simulated")
        attributes["scores"] = {
            key: value for key, value in manifest.items() if type(value) is float
        }
        attributes["predictions_sha256"] = manifest["inputs"]["predictions"]
    return drop_empty_values(attributes | _select_keys(manifest, "tools"))


def _select_keys(mapping: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: mapping.get(key) for key in keys}


def _get_shards_attributes(manifest: AnyShardsManifest) -> dict[str, Any]:
    declaration = manifest["declaration"]
    return {
        "dataset": manifest["dataset"],
        **_select_keys(declaration, "title", "variant", "upstream"),
        "downloads": [url for download in declaration["downloads"] for url in download["urls"]],
        **_select_keys(declaration, "terms", "citation"),
        "simulated": manifest["simulated"],
        "shareable": declaration["shareable"],
        # A partial manifest may lack the keys below.
        **_select_keys(manifest.get("totals") or {}, "videos", "frames"),
        "folds": manifest["folds"]["origin"] if "folds" in manifest else None,
        **_select_keys(manifest, "sigma", "settings"),
        **_get_sigma_attributes(manifest),
        **_get_alignment_attributes(manifest),
        "reader_sha256": manifest.get("gaze_readings", {}).get("reader_sha256"),
    }


def _get_sigma_attributes(manifest: AnyShardsManifest) -> dict[str, Any]:
    sigmas = {
        video: entry.get("sigma") or manifest.get("sigma")
        for video, entry in manifest["videos"].items()
    }
    return {"sigma": None, "sigma_by_video": sigmas} if len(set(sigmas.values())) > 1 else {}


def _get_alignment_attributes(manifest: AnyShardsManifest) -> dict[str, Any]:
    attributes: dict[str, Any] = {"accepted_findings": [], "unaccepted_findings": []}
    for finding in list_alignment_findings(manifest):
        key = "accepted_findings" if finding["accepted"] else "unaccepted_findings"
        attributes[key].append({"code": finding["code"], "message": finding["message"]})
    return attributes


def iter_source_nodes(manifest: AnyShardsManifest) -> Iterator[LineageNode]:
    """Yield a node for each source file in the shards `manifest`."""
    declaration = manifest["declaration"]
    source, downloads = declaration["source"], declaration["downloads"]
    for name, digest in manifest["inputs"].items():
        download = next(
            (candidate for candidate in downloads if fnmatchcase(name, candidate["file"])), None
        )
        archive = downloads[0] if len(downloads) == 1 and not download else None
        attributes = {
            "source": source,
            "url": download and next(iter(download["urls"]), None),
            "unpacked_from": archive and next(iter(archive["urls"]), archive["file"]),
            "terms": declaration["terms"],
            "simulated": manifest["simulated"],
        }
        yield LineageNode(
            id=make_node_id("source", source, name, digest),
            kind="source",
            label=name,
            digest=digest,
            path=format_source_path(source, name),
            facts=drop_empty_values(attributes),
        )


def make_weights_node(origin: WeightsOrigin) -> LineageNode:
    """Return a node for starting weights that are known only from a run's `origin` record."""
    digest = origin.get("checkpoint_sha256") or origin.get("sha256")
    label = origin["name"]
    attributes = {"name": label} | dict(origin)
    return LineageNode(
        id=make_node_id("weights", origin),
        kind="weights",
        label=label,
        digest=digest,
        facts=attributes,
    )
