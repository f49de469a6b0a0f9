"""The registry of table dialects, and the definitions of those that eye trackers export."""

from dataclasses import replace

import polars as pl

from avgaze.preprocessing.gaze.dialects import export_rules
from avgaze.preprocessing.gaze.dialects.dialect import (
    MIN_CONFIDENCE,
    VIDEO_COLUMN_PATTERNS,
    Dialect,
)
from avgaze.preprocessing.gaze.dialects.plain import PLAIN_DIALECT_VARIANTS
from avgaze.preprocessing.gaze.recording import CoordinateSpace
from avgaze.preprocessing.gaze.tabular.column_names import TIME_UNIT_PATTERN

_OPTIONAL_TIME_UNIT = f"(?:{TIME_UNIT_PATTERN})?"
_SCREEN_PIXELS = CoordinateSpace(on_screen=True, units="pixels")
_SCREEN_FRACTIONS = CoordinateSpace(on_screen=True, units="fractions")
_TOBII_PIXELS = "(_dacs_?px|_adcspx|_rcspx|_px)?"
c = pl.col


def _is_event(pattern: str) -> pl.Expr:
    return c("event").cast(pl.String).str.contains(f"(?i)^({pattern})s?$")


_EVENT_DROP_CONDITIONS = {
    "blink": _is_event("blink"),
    "saccade": _is_event("saccade|sacc|pso"),
    "no_position": _is_event("lost|eyes ?not ?found|invalid|missing"),
}


_DATA_VIEWER_COLUMNS = {"observer": "recording_session_label", "trial": "trial_index"}
_PUPIL_PLAYER_SPACE = CoordinateSpace(units="fractions", origin="bottom_left")
_LOW_CONFIDENCE = {"": c("confidence") < MIN_CONFIDENCE}

_PUPIL_CLOUD_DIALECTS = (
    Dialect(
        name="Pupil Cloud gaze",
        columns={
            "time": "timestamp_ns",
            "x": "gaze_x_px",
            "y": "gaze_y_px",
            "worn": "worn",
            "blink": "blink_id",
        },
        required_roles=("time", "x", "y", "blink"),
        space=CoordinateSpace(units="pixels"),
        time_unit="ns",
        first_frame=0,
        apply_sidecars=export_rules.add_scene_frames,
        lost_conditions={"": c("worn") == 0},
        drop_conditions={"blink": c("blink").is_not_null()},
    ),
    Dialect(
        name="Pupil Cloud fixations",
        columns={
            "time": "start_timestamp_ns",
            "end": "end_timestamp_ns",
            "x": "fixation_x_px",
            "y": "fixation_y_px",
        },
        space=CoordinateSpace(units="pixels"),
        time_unit="ns",
        first_frame=0,
        apply_sidecars=export_rules.add_scene_frames,
    ),
)
_DATA_VIEWER_FIXATIONS = Dialect(
    name="Data Viewer fixation report",
    columns={
        **_DATA_VIEWER_COLUMNS,
        "video": "video_name_start",
        "last_video": "video_name_end",
        "frame": "video_frame_index_start",
        "last_frame": "video_frame_index_end",
        "time": "current_fix_start",
        "end": "current_fix_end",
        "duration": "current_fix_duration",
        "x": "current_fix_x",
        "y": "current_fix_y",
    },
    required_roles=("x", "y"),
    alternative_roles=(
        ("time", "duration"),
        ("time", "end"),
        ("end", "duration"),
        ("frame", "last_frame"),
    ),
    video_variable_patterns=VIDEO_COLUMN_PATTERNS,
    may_restart=True,
    space=_SCREEN_PIXELS,
    time_unit="ms",
    first_frame=1,
    adjust_rows=export_rules.adjust_data_viewer_rows,
    infer_overrides=export_rules.infer_first_frame,
)
_DATA_VIEWER_SAMPLES = replace(
    _DATA_VIEWER_FIXATIONS,
    name="Data Viewer sample report",
    columns={
        **_DATA_VIEWER_COLUMNS,
        "video": "video_name",
        "frame": "video_frame_index",
        "message": "sample_message",
        "time": "timestamp",
        "x": ["left_gaze_x", "right_gaze_x", "average_gaze_x"],
        "y": ["left_gaze_y", "right_gaze_y", "average_gaze_y"],
        "x2": "right_gaze_x",
        "y2": "right_gaze_y",
        "blink": ["left_in_blink", "(right|average)_in_blink"],
        "blink2": "right_in_blink",
        "saccade": ["left_in_saccade", "(right|average)_in_saccade"],
        "saccade2": "right_in_saccade",
    },
    required_roles=("observer", "x", "y"),
    alternative_roles=(("time",), ("frame",)),
    lost_conditions={eye: c(f"blink{eye}") == 1 for eye in ("", "2")},
    drop_conditions={
        "blink": pl.any_horizontal(c("^blink2?$") == 1, False) & c("x").is_null(),
        "saccade": pl.any_horizontal(c("^saccade2?$") == 1, False),
    },
)
_PRO_LAB = Dialect(
    name="Tobii Pro Lab",
    columns={
        "observer": "participant_name",
        "trial": "recording_name",
        "video": "presented_media_name",
        "fallback_video": "presented_stimulus_name",
        "message": "event",
        "sensor": "sensor",
        "event": "eye_movement_type",
        "state": "validity_left",
        "state2": "validity_right",
        "time": [
            f"{clock}_timestamp{_OPTIONAL_TIME_UNIT}"
            for clock in ("recording", "computer", "eyetracker")
        ],
        "x": f"gaze_point_x{_TOBII_PIXELS}",
        "y": f"gaze_point_y{_TOBII_PIXELS}",
        "left": f"presented_media_position_x{_TOBII_PIXELS}",
        "top": f"presented_media_position_y{_TOBII_PIXELS}",
        "width": f"presented_media_width{_TOBII_PIXELS}",
        "height": f"presented_media_height{_TOBII_PIXELS}",
        "screen_width": f"recording_resolution_width{_TOBII_PIXELS}",
        "screen_height": f"recording_resolution_height{_TOBII_PIXELS}",
    },
    may_restart=True,
    space=_SCREEN_PIXELS,
    onset="first_sample",
    lost_conditions={"": (c("state") == "Invalid") & (c("state2") == "Invalid")},
    drop_conditions=_EVENT_DROP_CONDITIONS,
    infer_overrides=export_rules.infer_tobii_screen,
)
_PRO_LAB_WITHOUT_GAZE_POINT = replace(
    _PRO_LAB,
    columns={
        **_PRO_LAB.columns,
        **{
            axis: [
                f"{point}_{axis}{_TOBII_PIXELS}"
                for point in ("gaze_point_left", "gaze_point_right", "fixation_point")
            ]
            for axis in "xy"
        },
        **{f"{axis}2": f"gaze_point_right_{axis}{_TOBII_PIXELS}" for axis in "xy"},
    },
)
_TOBII_STUDIO = Dialect(
    name="Tobii Studio",
    columns={
        "observer": "participantname",
        "trial": "recordingname",
        "video": ["medianame", "stimuliname"],
        "message": ["event", "studioevent"],
        "event": "gazeeventtype",
        "time": ["recordingtimestamp", "timestamp"],
        "x": f"gazepointx{_TOBII_PIXELS}",
        "y": f"gazepointy{_TOBII_PIXELS}",
        "validity": "validityleft",
        "validity2": "validityright",
        "left": f"mediaposx{_TOBII_PIXELS}",
        "top": f"mediaposy{_TOBII_PIXELS}",
        "width": "mediawidth",
        "height": "mediaheight",
    },
    required_roles=("time", "x", "y", "validity", "validity2"),
    may_restart=True,
    space=_SCREEN_PIXELS,
    time_unit="ms",
    onset="first_sample",
    lost_conditions={"": (c("validity") > 1) & (c("validity2") > 1)},
    drop_conditions=_EVENT_DROP_CONDITIONS,
)
_TOBII_SDK = Dialect(
    name="Tobii Pro SDK",
    columns={
        "observer": "observer|subject|participant",
        "trial": "trial",
        "time": ["system_time_stamp", "device_time_stamp"],
        **{
            axis: [f"{eye}_gaze_point_on_display_area(_{axis})?" for eye in ("left", "right")]
            for axis in "xy"
        },
        **{f"{axis}2": f"right_gaze_point_on_display_area(_{axis})?" for axis in "xy"},
    },
    video_variable_patterns=VIDEO_COLUMN_PATTERNS,
    detects_markers=True,
    space=_SCREEN_FRACTIONS,
    time_unit="us",
)

# Add a new tracker's dialect here. The first dialect that matches a header is used.
TRACKER_DIALECTS = (
    _DATA_VIEWER_FIXATIONS,
    _DATA_VIEWER_SAMPLES,
    _PRO_LAB,
    _PRO_LAB_WITHOUT_GAZE_POINT,
    _TOBII_STUDIO,
    replace(
        _TOBII_STUDIO,
        columns={**_TOBII_STUDIO.columns, "time": "recordingtimestamp"},
        required_roles=("time", "x", "y"),
    ),
    _TOBII_SDK,
    Dialect(
        name="Tobii through E-Prime",
        columns={
            "observer": "subject",
            "trial": "trialid",
            "time": "tettime",
            "x": "xgazeposlefteye",
            "y": "ygazeposlefteye",
            "x2": "xgazeposrighteye",
            "y2": "ygazeposrighteye",
            "validity": "validitylefteye",
            "validity2": "validityrighteye",
        },
        space=_SCREEN_FRACTIONS,
        time_unit="ms",
        lost_conditions={eye: c(f"validity{eye}") > 1 for eye in ("", "2")},
    ),
    Dialect(
        name="Gazepoint",
        columns={
            "video": "media_name",
            "message": "user",
            "time": r"time(_\d+)*",
            "x": ["bpogx", "fpogx"],
            "y": ["bpogy", "fpogy"],
            "has_position": "bpogv",
            "blink": "bkid",
            "fix_id": "fpogid",
            "fix_x": "fpogx",
            "fix_y": "fpogy",
            "fix_start": "fpogs",
            "fix_duration": "fpogd",
            "in_fixation": "fpogv",
        },
        required_roles=("x", "y"),
        alternative_roles=(("time",), ("fix_x", "fix_y", "fix_start", "fix_duration")),
        may_restart=True,
        space=_SCREEN_FRACTIONS,
        time_unit="s",
        onset="first_sample",
        drop_conditions={
            "blink": c("blink") > 0,
            "no_position": c("has_position") == 0,
            "saccade": c("in_fixation") == 0,
        },
        adjust_rows=export_rules.adjust_gazepoint_rows,
        infer_overrides=export_rules.infer_gazepoint_onset,
    ),
    Dialect(
        name="Pupil Player gaze",
        columns={
            "frame": ["world_index", "index|world_frame_idx"],
            "time": ["gaze_timestamp", "world_timestamp", "timestamp"],
            "x": "norm_pos_x",
            "y": "norm_pos_y",
            "confidence": "confidence",
        },
        required_roles=("frame", "x", "y"),
        # Positions in pupil_positions.csv refer to the eye camera's image.
        excluded_column_pattern="diameter|eye_id|pupil_timestamp",
        space=_PUPIL_PLAYER_SPACE,
        time_unit="s",
        first_frame=0,
        lost_conditions=_LOW_CONFIDENCE,
        apply_sidecars=export_rules.apply_export_range,
    ),
    Dialect(
        name="Pupil Player fixations",
        columns={
            "frame": "start_frame(_index)?",
            "last_frame": "end_frame(_index)?",
            "x": "norm_pos_x",
            "y": "norm_pos_y",
            "confidence": "confidence",
        },
        required_roles=("frame", "last_frame", "x", "y"),
        space=_PUPIL_PLAYER_SPACE,
        first_frame=0,
        lost_conditions=_LOW_CONFIDENCE,
        apply_sidecars=export_rules.apply_export_range,
    ),
    *_PUPIL_CLOUD_DIALECTS,
)


# A plain table accepts many column names, so it is tried last.
DIALECTS = (*TRACKER_DIALECTS, *PLAIN_DIALECT_VARIANTS)
