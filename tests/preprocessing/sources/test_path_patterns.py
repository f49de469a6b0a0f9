"""Translation of path and message patterns to regular expressions."""

import re

import pytest

from avgaze.config.declaration import Declaration
from avgaze.preprocessing.sources.layout import SourceLayout
from avgaze.preprocessing.sources.path_patterns import compile_path_pattern, translate_pattern
from tests.support.error_fields import expect_error


@pytest.mark.parametrize(
    ("pattern", "path", "expected_groups"),
    [
        ("**/{observer}_{video}.csv", "a/b/p1_clip.csv", {"observer": "p1", "video": "clip"}),
        ("**/*.csv", "x.csv", {}),
        ("*.csv", "a/x.csv", None),
        ("{video}/{video}.csv", "a/a.csv", {"video": "a"}),
        ("{video}/{video}.csv", "a/b.csv", None),
        ("p[0-9]?.{csv,tsv}", "p1x.tsv", {}),
        ("p[!0-9].csv", "p1.csv", None),
        ("p[!0-9].csv", "px.csv", {}),
        ("{draft} (1).csv", "{draft} (1).csv", {}),
    ],
)
def test_compile_path_pattern_follows_shell_syntax(pattern, path, expected_groups):
    match = compile_path_pattern(pattern).fullmatch(path)
    assert (match and match.groupdict()) == expected_groups


def test_compile_path_pattern_rejects_invalid_character_range():
    with expect_error(subject=r"^\[z-a\]\.csv$", actual="range"):
        compile_path_pattern("[z-a].csv")


def test_translate_pattern_keeps_braces_and_brackets_literal_by_default():
    regex = translate_pattern("[x] {a,b}? *", {"*": ".*"})
    assert re.fullmatch(regex, "[x] {a,b}? anything")
    assert not re.fullmatch(regex, "x a? anything")


@pytest.mark.parametrize("extension", ["{mp4}", "{mp4,avi}"])
def test_source_layout_matches_choice_with_any_number_of_alternatives(extension):
    values = {"source": "lab", "videos": f"videos/{{video}}.{extension}", "gaze": {"file": "g.csv"}}
    layout = SourceLayout(Declaration.model_validate(values))
    assert layout.match_path("videos/dog.mp4", ["videos"]).video == "dog"
    assert layout.match_path("videos/dog.mov", ["videos"]) is None
