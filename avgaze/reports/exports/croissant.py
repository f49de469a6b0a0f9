"""A stored dataset's description in Croissant 1.0, the MLCommons format."""

from pathlib import PurePosixPath
from typing import Any

from avgaze.config.declaration import Declaration
from avgaze.lineage.graph import LineageGraph, LineageNode
from avgaze.reports.exports.citations import collect_citations, list_first_authors, render_bibtex

_CROISSANT_TERMS = (
    "citeAs column equivalentProperty extract field fileObject fileProperty fileSet format "
    "includes isLiveDataset jsonPath key md5 parentField path recordSet references regex repeated "
    "replace samplingRate separator source subField transform"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: f"cr:{term}" for term in _CROISSANT_TERMS.split()},
}
_FORMATS = {".parquet": "application/x-parquet", ".tar": "application/x-tar", ".txt": "text/plain"}
_VIDEO_COLUMN = ("Text", "The video's name")
_TABLES = {
    "videos": {
        "video": _VIDEO_COLUMN,
        "n_frames": ("Integer", "Its number of frames"),
        "fps": ("Float", "Its mean frame rate"),
        "width": ("Integer", "In pixels, as displayed at the source"),
        "height": ("Integer", "In pixels, as displayed at the source"),
        "has_audio": ("Boolean", "Whether it has an audio track"),
    },
    "fixations": {
        "video": _VIDEO_COLUMN,
        "frame": ("Integer", "From 0, in display order"),
        "observer": ("Text", "Null if the source does not identify observers"),
        "x": ("Float", "A fraction of the frame's width, from the left"),
        "y": ("Float", "A fraction of the frame's height, from the top"),
    },
    "splits": {
        "video": _VIDEO_COLUMN,
        "fold": ("Integer", "From 1"),
        "role": ("Text", "train, val or test"),
    },
}
_WORKSPACE_RELATIVE_PATH = "../.."  # From reports/croissant/.

CroissantObject = dict[str, Any]


def build_croissant(
    graph: LineageGraph, shards: LineageNode, declaration: Declaration
) -> CroissantObject:
    """Return the Croissant description of the dataset whose node in `graph` is `shards`."""
    attributes, ancestors = shards.facts, graph.select_ancestors(shards)
    sentences = [
        "Simulated data." if attributes.get("simulated") else "",
        attributes.get("title") and f"{attributes['title'].rstrip('.')}.",
        "Synchronized video frames, audio and gaze, as WebDataset shards and Parquet tables.",
        "" if attributes["shareable"] else "Its terms do not allow redistribution.",
    ]
    files = {PurePosixPath(name): digest for name, digest in shards.files.items()}
    description = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": shards.label,
        "description": " ".join(filter(None, sentences)),
        "version": f"1.0.0+{(shards.digest or '')[:12]}",
        "datePublished": shards.provenance["started_at"][:10] if shards.provenance else None,
        "creator": _list_creators(declaration),
        "url": attributes.get("upstream"),
        "license": attributes.get("terms"),
        "citeAs": render_bibtex(collect_citations(ancestors)),
        "keywords": [
            "eye tracking",
            "video saliency",
            *(["simulated"] if attributes["simulated"] else []),
        ],
        "isBasedOn": list(map(_describe_source, ancestors.list_nodes("source"))),
        "distribution": [
            *(
                _describe_file(path, digest)
                for path, digest in files.items()
                if path.suffix in _FORMATS
            ),
            {
                "@type": "cr:FileSet",
                "@id": "frame-files",
                "name": "frame-files",
                "containedIn": [{"@id": path.name} for path in files if path.suffix == ".tar"],
                "encodingFormat": "image/jpeg",
                "includes": "*.[0-9][0-9][0-9].jpg",
            },
        ],
        "recordSet": [*(_describe_table(name) for name in _TABLES), _describe_frames()],
    }
    return {key: value for key, value in description.items() if value}


def _list_creators(declaration: Declaration) -> list[CroissantObject]:
    """Return the dataset's creators. Croissant requires one, so the fallback is "not stated"."""
    if declaration.creator:
        return [
            {"@type": "sc:Person", "name": creator}
            if isinstance(creator, str)
            else {"@type": "sc:Organization", "name": creator.organization}
            for creator in declaration.creator
        ]
    # A published dataset cites its own paper first. A user's dataset may cite any paper.
    if declaration.downloads and (authors := list_first_authors(declaration.citation)):
        return [{"@type": "sc:Person", "name": author} for author in authors]
    return [
        {"@type": "sc:Organization", "name": "avgaze" if declaration.simulation else "not stated"}
    ]


def _describe_source(node: LineageNode) -> CroissantObject:
    metadata = {"name": node.label, "sha256": node.digest, "url": node.facts.get("url")}
    return {"@type": "sc:MediaObject", **{key: text for key, text in metadata.items() if text}}


def _describe_file(path: PurePosixPath, digest: str) -> CroissantObject:
    return {
        "@type": "cr:FileObject",
        "@id": path.name,
        "name": path.name,
        "contentUrl": f"{_WORKSPACE_RELATIVE_PATH}/{path}",
        "encodingFormat": _FORMATS[path.suffix],
        "sha256": digest,
    }


def _describe_field(
    record_set: str, name: str, data_type: str, description: str, source: CroissantObject
) -> CroissantObject:
    names = {"@id": f"{record_set}/{name}", "name": name, "description": description}
    return {"@type": "cr:Field", **names, "dataType": f"sc:{data_type}", "source": source}


def _describe_record_set(name: str, fields: list[CroissantObject]) -> CroissantObject:
    return {"@type": "cr:RecordSet", "@id": name, "name": name, "field": fields}


def _describe_table(name: str) -> CroissantObject:
    file = {"fileObject": {"@id": f"{name}.parquet"}}
    fields = [
        _describe_field(name, column, *metadata, file | {"extract": {"column": column}})
        for column, metadata in _TABLES[name].items()
    ]
    return _describe_record_set(name, fields)


def _describe_frames() -> CroissantObject:
    def describe_field(
        name: str, data_type: str, description: str, file_property: str
    ) -> CroissantObject:
        source = {"fileSet": {"@id": "frame-files"}, "extract": {"fileProperty": file_property}}
        return _describe_field("frames", name, data_type, description, source)

    naming = "<video>_<the sample's first frame>.<index in the sample>.jpg"
    image_field = describe_field("picture", "ImageObject", "The frame", "content")
    return _describe_record_set(
        "frames", [describe_field("file", "Text", naming, "filename"), image_field]
    )
