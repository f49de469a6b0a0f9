"""Tests of the summary that `avgaze add` prints."""

from avgaze.preprocessing.discovery.summary import format_section, format_study_summary
from tests.support.labs import make_video_header, read_lab_gaze, write_files


def test_summary_states_columns_timing_coordinates_and_exclusions(tmp_path):
    rows = ["Movie,Subject,time_ms,x,y,pupil", "a,p,0,640,360,3", "a,p,40,0,0,3", "cross,p,0,9,9,3"]
    rows.append("cross,p,40,9,9,3")
    write_files(tmp_path, {"gaze/all.csv": "\n".join(rows)})
    result = read_lab_gaze(tmp_path, screen=(1280, 720), placement="centre")
    headers = {"a": make_video_header()}
    lines = format_study_summary(result.study, result, headers, result.get_video_size)
    assert list(lines)[1:] == [
        "Gaze files      all.csv (table, samples)",
        "Columns         'Movie' as video, 'Subject' as observer, 'time_ms' as time, 'x' as x, "
        "'y' as y",
        "Unused columns  'pupil'",
        "Timing          times are in milliseconds; the first frame appears at time 0",
        "Coordinates     x and y are pixels of a 1280x720 screen, measured from the top left; "
        "the video is 640x360 with its top left corner at (320, 180)",
        "                the position (0, 0) means that the tracker lost the eye",
        "Videos          a (640x360): 1 observer, 2 rows of gaze, from all.csv",
        "Excluded        gaze for stimuli that are not among your videos: 'cross' (2 rows)",
    ]


def test_format_section_merges_repeated_lines_and_counts_the_omitted():
    lines = format_section("Videos", ["a", "a", "b", "c"], max_line_count=1)
    assert list(lines) == ["Videos          a", "                and 2 more"]
