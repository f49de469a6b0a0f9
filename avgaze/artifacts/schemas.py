"""The schema of each kind of manifest, and validation against it.

A schema is a TypedDict, so a validated manifest is the parsed JSON itself, with any keys that a
later version added. `NotRequired` marks a key that only some results or versions have.
"""

import json
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from pydantic import AfterValidator, Field, GetPydanticSchema, TypeAdapter, ValidationError

from avgaze.core.errors import AvgazeError, format_list

_MAX_VALUE_LENGTH = 80

Digests = dict[str, str]  # SHA-256 by file, dataset or video.
MetricMeans = dict[str, float | None]  # None where a metric is undefined.


class ManifestValidationError(AvgazeError):
    """A manifest lacks a key of its schema, or has a value of the wrong type."""

    key: str  # The dotted path of the invalid value.


def _require_keys(schema: type) -> GetPydanticSchema:
    """Return an annotation that validates a plain dictionary against the TypedDict `schema`."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(schema))


class _DownloadKeys(TypedDict):
    file: str
    urls: list[str]


class _GazeKeys(TypedDict, total=False):
    file: str | None
    files: str | None


class _DeclarationKeys(TypedDict):
    source: str
    upstream: str | None
    simulation: dict[str, Any] | None
    title: str
    terms: str
    citation: str
    shareable: bool
    downloads: list[_DownloadKeys]
    variant: str | None
    gaze: NotRequired[_GazeKeys]  # `anonymize_manifest` removes it.


class _DatasetSettingsKeys(TypedDict):
    videos: list[str] | None
    frames: dict[str, Any]
    split: dict[str, Any]


class _FlowSettingsKeys(TypedDict):
    method: str


class _ModelKeys(TypedDict):
    name: str


class _TableSettingsKeys(TypedDict):
    title: str
    rows: dict[str, dict[str, str]]


# Each of these is the `model_dump()` of a class in `avgaze.config`, which defines all its keys.
# Only the keys that are read directly from a manifest are validated here.
StoredDeclaration = Annotated[dict[str, Any], _require_keys(_DeclarationKeys)]
StoredDatasetSettings = Annotated[dict[str, Any], _require_keys(_DatasetSettingsKeys)]
StoredFlowSettings = Annotated[dict[str, Any], _require_keys(_FlowSettingsKeys)]
StoredModelSettings = Annotated[dict[str, Any], _require_keys(_ModelKeys)]
StoredTableSettings = Annotated[dict[str, Any], _require_keys(_TableSettingsKeys)]


class _Envelope(TypedDict, total=False):
    """The keys that `write_manifest` adds."""

    format_version: int
    seal: str


class ReceiptManifest(_Envelope):
    """`data/receipts/<dataset>.json`: the source files that `fetch` found."""

    kind: Literal["receipt"]
    dataset: str
    request: dict[str, Any]
    videos: dict[str, str]  # The input that holds each video's frames.
    files: Digests


class GazeSourceRecord(TypedDict):
    """The rows of one gaze file that belong to one video."""

    file: str | None  # None if `anonymize_manifest` finds the file among no inputs.
    first_row: int
    last_row: int


class VideoRecord(TypedDict, total=False):
    """The counts of one ingested video. A `PartialShardsManifest` has only some of the keys."""

    frames: dict[str, Any]  # Counts, of which those that the source does not state are null.
    sound: Literal["absent", "present", "silent"]
    sound_samples: dict[str, int]
    gaze_rows: dict[str, int]
    gaze_rows_by_observer: dict[str, dict[str, int]]
    gaze_points: int
    gaze_sources: list[GazeSourceRecord]
    sigma: float


class FoldsRecord(TypedDict):
    """How a dataset's videos were assigned to folds."""

    origin: str
    oddities: list[str]
    copies: list[Any]  # Pairs of duplicate videos.


class ShardsTotals(TypedDict):
    """The sums of a dataset's `VideoRecord`s."""

    videos: int
    frames: int
    frames_without_gaze: int
    gaze_rows: dict[str, int]
    gaze_files_passed_over: int
    sound_samples: dict[str, int]


class AlignmentFindingRecord(TypedDict):
    """A finding or a suspicion of the alignment audit."""

    code: str
    videos: list[str]
    message: str
    fix: str
    settings: dict[str, Any]  # The declaration's keys that would correct it, with new values.
    accepted: bool


class AlignmentRecord(TypedDict):
    """The result of the alignment audit."""

    findings: list[AlignmentFindingRecord]
    suspicions: list[AlignmentFindingRecord]
    not_audited: dict[str, str]  # The reason, by video.
    is_time_confirmed: bool
    is_position_confirmed: bool


class _ShardsSources(_Envelope):
    kind: Literal["shards"]
    dataset: str
    simulated: bool
    declaration: StoredDeclaration
    inputs: Digests
    video_files: dict[str, str]
    videos: dict[str, VideoRecord]
    alignment: NotRequired[AlignmentRecord]  # Version 0.2.0 stored no audit.


class ShardsRecord(_ShardsSources):
    """A `ShardsManifest` without the digests of its files."""

    sigma: float
    settings: StoredDatasetSettings
    tools: dict[str, str]
    gaze_readings: dict[str, str]
    folds: FoldsRecord
    totals: ShardsTotals
    videos_not_ingested: list[str]
    videos_not_shown: list[str]
    empty_roles: list[str]


class ShardsManifest(ShardsRecord):
    """`data/shards/<dataset>/manifest.json`."""

    outputs: Digests


class PartialShardsManifest(_ShardsSources, total=False):
    """The part of a `ShardsManifest` that survives anonymization, or that a receipt implies."""

    sigma: float
    settings: StoredDatasetSettings
    tools: dict[str, str]
    gaze_readings: dict[str, str]
    folds: FoldsRecord
    totals: ShardsTotals
    outputs: Digests


AnyShardsManifest = ShardsManifest | PartialShardsManifest


class FlowEncoding(TypedDict):
    """How optical flow is stored in PNG files."""

    layout: str
    direction: str
    units: str
    zero: int
    steps_to_bound: int
    pixels_per_step: float
    first_frame: str


class FlowRecord(_Envelope):
    """A `FlowManifest` without the digests of its files."""

    kind: Literal["flow"]
    dataset: str
    simulated: bool
    settings: StoredFlowSettings
    encoding: FlowEncoding
    tools: dict[str, str]
    inputs: Digests  # Of each video's frames.
    totals: dict[str, float]
    videos: dict[str, dict[str, float]]


class FlowManifest(FlowRecord):
    """`data/flow/<dataset>/manifest.json`."""

    outputs: Digests


class WeightsOrigin(TypedDict):
    """The origin of starting weights: random, a Hugging Face repository, a URL or a local file."""

    name: str
    is_the_papers: bool
    repository: NotRequired[str]
    url: NotRequired[str]
    file: NotRequired[str]
    sha256: NotRequired[str]
    file_sha256: NotRequired[str]
    checkpoint_sha256: NotRequired[str]


class WeightsManifest(_Envelope):
    """`data/weights/<name>/manifest.json`."""

    kind: Literal["weights"]
    origin: WeightsOrigin
    outputs: Digests


class DuplicateRecord(TypedDict):
    """A video whose content also occurs in another role."""

    dataset: str
    video: str
    copy_of: list[str]  # Each as `dataset/video`.
    scored: NotRequired[bool]  # Only in `seen_in_training`.


class FindingRecord(TypedDict):
    """An accepted alignment finding that affects a score."""

    dataset: str
    used_for: Literal["training", "scoring"]
    code: str
    videos: list[str]
    message: str


class RunInputs(TypedDict):
    """The digests of the manifests that a run read, by dataset."""

    shards: Digests
    flow: Digests


class RunVideos(TypedDict):
    """A run's video names, by role and dataset."""

    train: dict[str, list[str]]
    val: dict[str, list[str]]


class RunRecord(_Envelope):
    """A `RunManifest` without the digests of its files, as its checkpoint embeds it."""

    kind: Literal["run"]
    experiment: str
    fold: int
    simulated: bool
    model: StoredModelSettings
    training: dict[str, Any]
    inputs: RunInputs
    frames: dict[str, Any] | None  # None for a baseline that read no dataset.
    flow: StoredFlowSettings | None
    videos: RunVideos
    withheld_copies: list[DuplicateRecord]
    tools: dict[str, str]
    code: dict[str, Any]
    model_file: NotRequired[dict[str, str]]  # Only for a custom network.
    # A baseline has none of the keys below.
    starting_weights: NotRequired[dict[str, WeightsOrigin]]
    kept_epoch: NotRequired[int]
    batch_size: NotRequired[int]
    steps: NotRequired[int]
    clips_an_epoch: NotRequired[int]
    clips_dropped_an_epoch: NotRequired[int]
    compute: NotRequired[dict[str, Any]]


class RunManifest(RunRecord):
    """`runs/<experiment>/<run>/manifest.json`."""

    outputs: Digests


class EvaluationInputs(RunInputs):
    """The digests of the manifests that an evaluation read."""

    run: str


class EvaluationManifest(_Envelope):
    """`runs/<experiment>/<run>/evaluation.json`."""

    kind: Literal["evaluation"]
    protocol: str
    simulated: bool
    caveat: NotRequired[str]
    run: str  # The directory of the evaluated run, relative to the workspace.
    inputs: EvaluationInputs
    tools: dict[str, str]
    compute: dict[str, Any]
    whole_and_as_published: list[str]
    seen_in_training: list[DuplicateRecord]
    accepted_findings: NotRequired[list[FindingRecord]]
    total_videos: NotRequired[dict[str, int]]
    videos: int
    frames: dict[str, Any]
    datasets: dict[str, MetricMeans]
    sound_checks: NotRequired[dict[str, dict[str, Any]]]
    outputs: Digests


class TableManifest(_Envelope):
    """`reports/tables/<table>.json`."""

    kind: Literal["table"]
    table: str
    simulated: bool
    settings: StoredTableSettings
    notes: NotRequired[list[str]]
    inputs: Digests  # Of the evaluations' manifests, by path.
    outputs: Digests


class TrainingDataRecord(TypedDict):
    """The data that the run behind a prediction trained and validated on."""

    videos: dict[str, dict[str, str | None]]  # The video file's digest, by dataset and video.
    accepted_findings: list[FindingRecord]


class PredictionRun(TypedDict):
    """The run that made a prediction."""

    experiment: str
    fold: int
    model: StoredModelSettings


class PredictionInputs(TypedDict):
    """The digests of a prediction's video file and run manifest."""

    video: str
    run: str


class PredictionRecord(TypedDict):
    """The keys of a `PredictionManifest` that are known before any map is written."""

    video: str
    simulated: bool
    damage: list[str]
    run: PredictionRun
    training_data: NotRequired[TrainingDataRecord]
    inputs: PredictionInputs
    tools: dict[str, str]
    compute: dict[str, Any]


class PredictionManifest(_Envelope, PredictionRecord):
    """`prediction.json`, which `avgaze predict` writes beside the maps."""

    kind: Literal["prediction"]
    frames: int


class ScoreInputs(TypedDict):
    """The digests of the scored maps and of the shards' manifest."""

    predictions: str
    shards: str


class ScoreManifest(_Envelope):
    """The output of `avgaze score`. It also has each metric's mean, under the metric's name."""

    kind: Literal["score"]
    protocol: str
    dataset: str
    fold: int | None
    simulated: bool
    inputs: ScoreInputs
    tools: dict[str, str]
    numbered_from: int
    frames: dict[str, Any]
    maps_not_scored: int
    folders_not_scored: list[str]
    seen_in_training: NotRequired[list[DuplicateRecord]]
    accepted_findings: NotRequired[list[FindingRecord]]
    warnings: NotRequired[list[str]]
    total_videos: NotRequired[int]
    videos: dict[str, MetricMeans]


class GitState(TypedDict):
    """The state of a git repository when a stage ran."""

    revision: str | None  # None before the first commit.
    uncommitted_changes: bool


class ProvenanceRecord(TypedDict):
    """When, where and with which code a stage ran."""

    stage: str
    started_at: Annotated[str, AfterValidator(datetime.fromisoformat)]
    duration_s: Annotated[float, Field(ge=0, lt=1e9)]
    machine: str
    platform: str
    python: str
    avgaze: str
    code: GitState | None
    workspace: GitState | None


class ProvenanceManifest(_Envelope, ProvenanceRecord):
    """`provenance/<stage>.json`."""

    kind: Literal["provenance"]


class EmbeddedLineage(TypedDict):
    """The lineage in a checkpoint's metadata."""

    format_version: int
    run: RunRecord
    parents: dict[str, Annotated[PartialShardsManifest | FlowManifest, Field(discriminator="kind")]]
    git_blobs: dict[str, str]


Manifest = (
    ReceiptManifest
    | ShardsManifest
    | FlowManifest
    | WeightsManifest
    | RunManifest
    | EvaluationManifest
    | TableManifest
    | PredictionManifest
    | ScoreManifest
    | ProvenanceManifest
)
MANIFEST_SCHEMAS: dict[str, type[Manifest]] = {
    "receipt": ReceiptManifest,
    "shards": ShardsManifest,
    "flow": FlowManifest,
    "weights": WeightsManifest,
    "run": RunManifest,
    "evaluation": EvaluationManifest,
    "table": TableManifest,
    "prediction": PredictionManifest,
    "score": ScoreManifest,
    "provenance": ProvenanceManifest,
}


def validate_document[T](document: object, schema: type[T], path: str | Path, fix: str) -> T:
    """Return the parsed JSON `document` itself, typed as `schema`.

    Raise `ManifestValidationError` for the first invalid value, naming the file `path` and `fix`.
    """
    try:
        _get_adapter(cast(Any, schema)).validate_python(document, strict=True)
    except ValidationError as error:
        raise _make_validation_error(error, path, fix) from None
    return cast(T, document)


def format_json_value(value: object) -> str:
    """Return `value` as JSON for a message, truncated if it is long."""
    text = json.dumps(value, ensure_ascii=False)
    return f"{text[:_MAX_VALUE_LENGTH]}..." if len(text) > _MAX_VALUE_LENGTH else text


@cache  # Building a validator takes milliseconds, so only those in use are built.
def _get_adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _make_validation_error(
    error: ValidationError, path: str | Path, fix: str
) -> ManifestValidationError:
    details = error.errors(include_url=False)[0]
    key, value = ".".join(map(str, details["loc"])), details["input"]
    if details["type"] == "missing":
        expected, actual = f"the key `{key}`", f"only the keys {format_list(value, 24)}"
    else:
        requirement = details["msg"].removeprefix("Input should be ")
        expected = f"{requirement} for `{key}`" if key else requirement
        actual = format_json_value(value)
    validation_error = ManifestValidationError(path, expected, actual, fix)
    validation_error.key = key
    return validation_error
