"""Records of the duplicate videos in a run or an evaluation. This module imports no PyTorch."""

from collections.abc import Iterator, Mapping, Sequence

from avgaze.artifacts.schemas import DuplicateRecord
from avgaze.core.errors import format_list


def make_duplicate_records(
    duplicates: Mapping[tuple[str, str], list[tuple[str, str]]],
) -> list[DuplicateRecord]:
    """Return a record for each (dataset, video) key of `duplicates`, with its matching videos."""
    return [
        {"dataset": dataset, "video": video, "copy_of": sorted(map("/".join, matches))}
        for (dataset, video), matches in sorted(duplicates.items())
    ]


def format_duplicates(records: Sequence[DuplicateRecord]) -> str:
    """Return `records` as a list like `lab/a = lab/b, lab/c = hevc/d`."""
    names = (
        " = ".join([f"{record['dataset']}/{record['video']}", *record["copy_of"][:3]])
        for record in records
    )
    return format_list(dict.fromkeys(names))


def describe_leaked_videos(records: Sequence[DuplicateRecord]) -> Iterator[str]:
    """Yield notes on the test videos in `records`, the `seen_in_training` of evaluations."""
    if excluded := [record for record in records if not record["scored"]]:
        names = format_duplicates(excluded)
        yield f"excluded, because the run trained or validated on the same video content: {names}"
    if scored := [record for record in records if record["scored"]]:
        yield (
            "scored as in the published folds, although the run trained or validated on the "
            f"same video content: {format_duplicates(scored)}"
        )
