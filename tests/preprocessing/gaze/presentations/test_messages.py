"""Tests of trials, onsets and video names taken from messages in simulated ASC files."""

import pytest

from avgaze.core.errors import AvgazeError
from tests.support.labs import list_rows, read_lab_gaze, write_files


def read_asc(tmp_path, log, videos=("a", "b"), fixations=(), **keys):
    """Read an ASC file with the messages in `log`, which has the form `TIME TEXT;...`.

    Without `fixations`, the file has samples whose x is a tenth of their time.
    """
    lines = [(int(text.split()[0]) - 0.5, f"MSG\t{text.strip()}") for text in log.split(";")]
    lines += [(end, f"EFIX R {start}\t{end}\t1\t{x}\t9.0\t900") for start, end, x in fixations]
    if not fixations:
        lines += [(time, f"{time}\t{time / 10}\t9.0\t900.0\t...") for time in range(1000, 4000, 50)]
    header = "MSG 1 DISPLAY_COORDS 0 0 639 359\nSTART 990 RIGHT\nSAMPLES GAZE RIGHT\n"
    text = header + "\n".join(line for _, line in sorted(lines, key=lambda pair: pair[0]))
    return read_lab_gaze(write_files(tmp_path, {"gaze/p.asc": text}), videos, **keys)


def get_onsets(result):
    return {
        video: [presentation.onset for presentation in presentations]
        for video, presentations in result.study.presentations.items()
    }


THREE_ONSETS = "1100 VIDEO_ONSET;2100 VIDEO_ONSET;3100 VIDEO_ONSET"


@pytest.mark.parametrize(
    ("pattern", "template", "numbers"),
    [
        ("begin", "begin {}", (0, 1, 2)),
        ("TRIAL * START", "TRIAL {} START", (7, 2, 1)),
        ("new_trial", "new_trial_{}", ("000", "001", "002")),
        ("trial", "trial={} repeat 1", (3, 1, 2)),
        ("go", "go block 1 trial {}", (5, 2, 1)),
        ("TRIG 10", "TRIG 10 {}", (9, 1, 2)),
        ("begin", "begin {}", ("practice", 2, 1)),
    ],
)
def test_trial_numbers_come_from_trial_messages(tmp_path, pattern, template, numbers):
    starts = ";".join(f"{1000 * n} {template.format(t)}" for n, t in enumerate(numbers, 1))
    keys = {"messages": {"trial": pattern}, "names": {"trial 1": "a", "trial 2": "b"}}
    result = read_asc(tmp_path, f"{starts};{THREE_ONSETS}", **keys)
    onsets = {str(number).lstrip("0"): 1000 * n + 100 for n, number in enumerate(numbers, 1)}
    assert get_onsets(result) == {"a": [onsets["1"]], "b": [onsets["2"]]}


def test_trials_without_numbers_are_counted_from_1(tmp_path):
    log = f"1000 begin;1900 begin_end;2000 begin;3000 begin;{THREE_ONSETS}"
    result = read_asc(tmp_path, log, messages={"trial": "begin"}, names={"trial 2": "a"})
    assert get_onsets(result) == {"a": [2100]}


@pytest.mark.parametrize("name", ["", " a.mp4", " a", " 3"])
@pytest.mark.parametrize(
    "other",
    ["Stim_off", "stim off", "stim-end", "stim.hidden", "stim aus", "stim_mask", "stimulus"],
)
def test_onset_pattern_prefers_the_exact_message(tmp_path, other, name):
    log = f"1000 TRIALID a;1100 stim{name};2000 {other}{name}"
    assert get_onsets(read_asc(tmp_path, log, messages={"onset": "stim"})) == {"a": [1100]}


@pytest.mark.parametrize(
    ("log", "pattern", "expected"),
    [
        ("1100 stim_on a.mp4;2000 stim_off a.mp4", "stim", {"a": [1100]}),
        ("1100 stim a.mp4;2000 stim a.mp4 off", "stim", {"a": [1100]}),
        ("1100 stim a.mp4 on;2000 stim a.mp4 off", "stim", {"a": [1100]}),
        ("1100 stim a.mp4 sound on;2000 stim b.mp4 sound off", "stim", {"a": [1100], "b": [2000]}),
        ("1100 stim_a;2000 stim_b", "stim", {"a": [1100], "b": [2000]}),
        ("1100 stim x a.mp4;2000 stim y b.mp4", "stim*", {"a": [1100], "b": [2000]}),
        ("1100 stim a.mp4;2000 stim_off b.mp4", "stim_off", {"b": [2000]}),
        ("1000 TRIALID a;1100 go;2000 TRIALID b;2100 go late", "go", {"a": [1100], "b": [2100]}),
        ("1000 TRIALID a;1100 go;2000 TRIALID b;2100 go off", "go", {"a": [1100]}),
        ("1000 TRIALID a;1100 video start;1200 video start failed", None, {"a": [1100]}),
    ],
)
def test_onset_pattern_matches_a_prefix(tmp_path, log, pattern, expected):
    assert get_onsets(read_asc(tmp_path, log, messages={"onset": pattern})) == expected


def test_onset_pattern_is_rejected_if_it_matches_two_kinds_of_message(tmp_path):
    log = "1000 TRIALID a;1100 stim_cue;1500 stim_shown"
    with pytest.raises(AvgazeError, match="'stim_cue', 'stim_shown'"):
        read_asc(tmp_path, log, messages={"onset": "stim"})


TWO_TRIALS = "1000 TRIALID 1;1100 VIDEO_ONSET;2000 TRIALID 2;2100 VIDEO_ONSET"


@pytest.mark.parametrize(
    "names",
    [
        "995 file a.mp4;1995 file b.mp4",
        "1005 file a.mp4;2005 file b.mp4",
        "995 file a.mp4;2005 file b.mp4",
        "1005 file a.mp4;1995 file b.mp4",
        "1995 file a.mp4;3995 file b.mp4",
        "1105 file a.mp4;2105 file b.mp4",
        "995 file C:\\x\\a.mp4;1995 file C:\\y\\b.mp4;3995 file C:\\y\\c.mp4;1990 TRIAL_RESULT 0;"
        "3990 TRIAL_RESULT 0",
        "995 !V TRIAL_VAR video a;1995 !V TRIAL_VAR video b",
        "995 file a.mp4;1200 file b.mp4",
        "995 open a.mp4;1900 close a.mp4;1995 open b.mp4;3900 close b.mp4",
        "1005 file a.mp4;1900 preload b.mp4;2005 file b.mp4",
        "900 list b.mp4;901 list a.mp4;1005 file a.mp4;2005 file b.mp4",
        "900 target calibration.avi;1005 file a.mp4;2005 file b.mp4",
    ],
)
def test_video_name_is_assigned_to_trial_that_presents_it(tmp_path, names):
    assert get_onsets(read_asc(tmp_path, f"{TWO_TRIALS};{names}")) == {"a": [1100], "b": [2100]}


def test_video_name_is_assigned_when_logged_before_only_trial(tmp_path):
    log = "995 file b.mp4;1000 TRIALID 1;1100 VIDEO_ONSET"
    assert get_onsets(read_asc(tmp_path, log)) == {"b": [1100]}


def test_video_name_between_trials_is_rejected_until_declared(tmp_path):
    log = f"1000 TRIALID 1;2000 TRIALID 2;3000 TRIALID 3;{THREE_ONSETS}"
    log += ";1990 file a.mp4;2990 file b.mp4"
    with pytest.raises(AvgazeError, match=r"--trial-message 'file \{video\}'.*--video-message"):
        read_asc(tmp_path, log)
    for kind, onset in (("trial", 2100), ("video", 1100)):
        result = read_asc(tmp_path, log, messages={kind: "file {video}"})
        assert get_onsets(result) == {"a": [onset], "b": [onset + 1000]}


def test_video_name_is_assigned_when_presented_twice_in_a_row(tmp_path):
    log = "1050 file a.mp4;2050 file a.mp4;3050 file b.mp4;" + THREE_ONSETS
    assert get_onsets(read_asc(tmp_path, log)) == {"a": [1100, 2100], "b": [3100]}


@pytest.mark.parametrize(
    "continuation",
    ["2 of 3", "1. Look\n\n2. Press", "640 360 25", "1500 ms later", "7\t8\t9", "END of part 1"],
)
def test_multi_line_message_adds_no_samples(tmp_path, continuation):
    log = f"5 note\n{continuation};1000 play a\n{continuation};1500 note\n{continuation}"
    rows = read_asc(tmp_path, log, messages={"onset": "play {video}"}).rows["a"]
    assert rows["time_ms"].to_list() == list(range(0, 3000, 50))


def test_corrupt_sample_after_a_message_is_rejected(tmp_path):
    with pytest.raises(AvgazeError, match="'1o5'"):
        read_asc(tmp_path, "1000 VIDEO_ONSET a;1500 note\n1500\t1o5\t9.0\t900.0")


def test_fixation_is_kept_when_it_overlaps_trial_start(tmp_path):
    log = "1000 TRIALID a;1100 VIDEO_ONSET;2000 TRIALID b;2100 VIDEO_ONSET"
    fixations = [(995, 1400, 10), (1800, 2500, 20)]
    rows = read_asc(tmp_path, log, fixations=fixations).rows
    assert list_rows(rows["a"], "time_ms", "duration_ms", "x") == [(-105, 405, 10), (700, 200, 20)]
    assert list_rows(rows["b"], "time_ms", "duration_ms", "x") == [(-300, 700, 20)]


def test_first_sample_of_a_file_of_fixations_is_the_start_of_recording(tmp_path):
    log, fixations = "980 TRIALID a;2000 TRIALID b", [(1300, 1400, 10), (1800, 2500, 20)]
    result = read_asc(tmp_path, log, fixations=fixations, onset="first_sample")
    assert get_onsets(result) == {"a": [990], "b": [2000]}


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("dropped_count", [1, 2])
def test_frame_base_holds_for_a_trial_that_lacks_its_first_frame(tmp_path, base, dropped_count):
    log = ["1000 TRIALID a", "2000 TRIALID b"]
    log += [f"{1100 + 50 * n} F {n + base}" for n in range(4)]
    log += [f"{2100 + 50 * n} F {n + base}" for n in range(dropped_count, 4)]
    rows = read_asc(tmp_path, ";".join(log), messages={"frame": "F {frame}"}).rows
    assert rows["a"]["frame"].to_list() == [0, 1, 2, 3]
    assert rows["b"]["frame"].to_list() == list(range(dropped_count, 4))


def test_frame_messages_are_rejected_when_count_continues_across_videos(tmp_path):
    log = "1000 TRIALID a;1100 F 1;1900 F 20;2000 TRIALID b;2100 F 21;2200 F 22"
    with pytest.raises(AvgazeError, match="lowest frame number is 21"):
        read_asc(tmp_path, log, messages={"frame": "F {frame}"})


def test_frame_messages_need_declared_base_when_frames_0_and_n_occur(tmp_path):
    log = ";".join(f"{1000 + 50 * n} F {n}" for n in range(51))
    keys = {"videos": ("a",), "messages": {"frame": "F {frame}"}}
    with pytest.raises(AvgazeError, match=r"both 0 and 50(.|\n)*--first-frame"):
        read_asc(tmp_path, log, **keys)
    rows = read_asc(tmp_path, log, first_frame=1, **keys).rows["a"]
    assert list_rows(rows.filter(frame=0), "x") == [(105,)]


def test_mention_prefix_ignores_video_name_inside_earlier_word(tmp_path):
    log = "990 prepare b.mp4;1000 TRIALID 1;1100 VIDEO_ONSET;"
    log += "2990 prepare a.mp4;3000 TRIALID 2;3100 VIDEO_ONSET"
    assert get_onsets(read_asc(tmp_path, log)) == {"a": [3100], "b": [1100]}
