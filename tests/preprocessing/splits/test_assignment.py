from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from avgaze.config.dataset import SplitSettings
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.splits.assignment import assign_roles, validate_split_lists

names = st.lists(st.text(min_size=1, max_size=6), min_size=3, max_size=20, unique=True)
splits = st.builds(SplitSettings, folds=st.integers(2, 6), seed=st.integers(0, 99))


@given(names, splits)
def test_assign_roles_tests_each_video_in_exactly_one_fold(videos, split):
    rows = assign_roles(videos, split, [])
    assert len({row[:2] for row in rows}) == len(rows) == len(videos) * split.folds
    assert sorted(video for video, _, role in rows if role == "test") == sorted(videos)


@given(names, splits)
def test_assign_roles_is_stable_when_videos_are_added(videos, split):
    look_alikes = [videos[:2]]
    assert set(assign_roles(videos[1:], split, look_alikes)) < set(
        assign_roles(videos, split, look_alikes)
    )


@given(names, splits)
def test_assign_roles_gives_look_alikes_one_role(videos, split):
    rows = assign_roles(videos, split, [videos[:2], videos[1:3]])
    assert len({(fold, role) for video, fold, role in rows if video in videos[:3]}) == split.folds


def test_assign_roles_follows_requested_fractions():
    rows = assign_roles(map(str, range(3000)), SplitSettings(folds=3, val_share=0.15), [])
    counts = Counter(role for _, fold, role in rows if fold == 2)
    assert counts == pytest.approx({"test": 1000, "val": 300, "train": 1700}, rel=0.12)


def test_assign_roles_extends_listed_role_to_look_alikes():
    rows = assign_roles("abcd", SplitSettings(test=["a"], val=["c"]), [["a", "b"]])
    assert [role for *_, role in rows] == ["test", "test", "val", "train"]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"test": ["jonny"]}, "did you mean 'johnny'"),
        ({"test": ["a"], "val": ["a"]}, "in one role"),
        ({"test": ["a"], "val": ["b"]}, "b in `val` and a in `test`"),
    ],
)
def test_validate_split_lists_rejects_invalid_lists(lists, message):
    with pytest.raises(AvgazeError, match=message):
        validate_split_lists(
            "params.yaml", SplitSettings(**lists), ["a", "b", "johnny"], [["a", "b"]]
        )
