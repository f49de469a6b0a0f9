"""Detection of results in `dvc.lock` that `dvc push` must not upload."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from avgaze.artifacts.dvc_files import make_corrupt_dvc_file_error, read_stages
from avgaze.config.declaration_loader import list_declaration_chain, load_declaration
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import SHARD_DIRECTORY
from avgaze.pipeline.stage_builder import StageBuilder, StageDefinition, can_contain_frames

# This stage omits the frames of the datasets that are restricted at the time that it runs.
REPORT_STAGE = "report"


def find_stages_with_restricted_frames(
    builder: StageBuilder, stages: Mapping[str, StageDefinition]
) -> Iterator[str]:
    """Yield the stages whose locked outputs may contain frames of a dataset that is not shareable.

    Such outputs come from earlier settings. `dvc push` uploads what `dvc.lock` records, even if it
    is stale.
    """
    lock_path = builder.workspace.root / "dvc.lock"
    for name, locked_stage in read_stages(lock_path).items():
        outs = stages.get(name, {}).get("outs", ())
        if not any(isinstance(out, str) and can_contain_frames(Path(out)) for out in outs):
            continue
        try:
            deps = {dep["path"]: dep.get("md5") for dep in locked_stage.get("deps", ())}
        except (AttributeError, KeyError, TypeError):
            raise make_corrupt_dvc_file_error(lock_path) from None
        is_report = name == REPORT_STAGE
        paths = deps.keys() if is_report else deps.keys() - stages[name]["deps"]
        datasets = (Path(dep).name for dep in paths if dep.startswith(f"{SHARD_DIRECTORY}/"))
        if any(
            _can_expose_dataset(builder, dataset, deps if is_report else {}) for dataset in datasets
        ):
            yield name


def _can_expose_dataset(
    builder: StageBuilder, dataset: str, locked_md5s: Mapping[str, str]
) -> bool:
    """Return whether a locked result may contain frames of `dataset` against its terms.

    `locked_md5s` maps the stage's dependencies to their MD5s. A stage that ran with the current
    declaration has already omitted the frames.
    """
    workspace = builder.workspace
    try:
        files = list_declaration_chain(workspace, dataset)
        variants = [None, *load_declaration(workspace, dataset).variants]
        shareable = {load_declaration(workspace, dataset, name).shareable for name in variants}
    except AvgazeError:
        return True
    files += [workspace.params_path] if len(shareable) > 1 else []
    return False in shareable and any(
        locked_md5s.get(builder.format_path(file))
        != hashlib.md5(file.read_bytes(), usedforsecurity=False).hexdigest()
        for file in files
    )
