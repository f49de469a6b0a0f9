"""A known gaze recording, and a seeded generator that writes it in random dialects."""

import csv
import io
import random
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

WIDTH, HEIGHT, FRAME_COUNT, FRAME_MS = 640, 360, 50, 40
SCREEN = (1280, 1024)
VIDEOS = ("clip_01", "clip_02")
OBSERVERS = ("ann", "bea", "cat")


class GazeEvent(NamedTuple):
    """A fixation or, if `is_valid` is false, an interval in which the tracker lost the eye."""

    video: str
    observer: str
    session: int
    first_frame: int
    last_frame: int
    x: int
    y: int
    is_valid: bool


def create_recording():
    """Return events in which `ann` sees `clip_01` twice, and each viewing loses the eye once."""
    rng, events = random.Random(0), []
    viewings = [(video, observer, 1) for observer in OBSERVERS for video in VIDEOS]
    for viewing in sorted([*viewings, ("clip_01", "ann", 2)], key=lambda key: key[1:]):
        bounds = [0, *sorted(rng.sample(range(5, FRAME_COUNT - 4, 5), 5)), FRAME_COUNT]
        for index in range(len(bounds) - 1):
            x, y = 32 * rng.randint(3, 16), 18 * rng.randint(3, 16)
            events.append(
                GazeEvent(*viewing, bounds[index], bounds[index + 1] - 1, x, y, index != 2)
            )
    return events


def list_known_points(events):
    """Return (video, frame, x, y) for each frame of each valid event, sorted."""
    return sorted(
        (event.video, frame, event.x, event.y)
        for event in events
        if event.is_valid
        for frame in range(event.first_frame, event.last_frame + 1)
    )


@dataclass
class StudyDialect:
    """The conventions that all files of a study share, because they have one declaration."""

    clock: str
    space: str
    layout: str
    options: dict

    @classmethod
    def from_rng(cls, rng):
        spaces = {
            "video": {},
            "fractions": {"units": "fractions"},
            "bottom_left": {"origin": "bottom_left"},
            "screen": {"screen": SCREEN, "placement": "centre"},
            "screen_centre": {"screen": SCREEN, "placement": "centre", "origin": "centre"},
        }
        space = rng.choice(["video"] * 3 + list(spaces))
        clock = rng.choice(["frame", "frame", "time", "time", "tracker_time"])
        options = spaces[space] | ({"onset": "first_sample"} if clock == "tracker_time" else {})
        if rng.random() < 0.1 and space != "bottom_left":  # The direction of y cannot be inferred.
            options = {}
        return cls(clock, space, rng.choice(["one", "observer", "viewing"]), options)


def write_study(events, dialect, rng):
    """Return each file's name, content and events. Column names vary randomly between files."""

    def get_file_name(event):
        if dialect.layout == "one":
            return "gaze/all.csv"
        if dialect.layout == "observer":
            return f"gaze/{event.observer}.csv"
        return f"gaze/{event.observer}{'again' * (event.session - 1)}_{event.video}.csv"

    groups = groupby(sorted(events, key=get_file_name), get_file_name)
    events_by_file = {name: list(group) for name, group in groups}
    return [(name, _format_file(part, dialect, rng), part) for name, part in events_by_file.items()]


def _format_file(events, dialect, rng):
    is_by_fixation = rng.random() < 0.3
    writers = [
        _make_identity_writer(dialect, rng),
        _make_time_writer(dialect, rng, is_by_fixation),
        _make_position_writer(dialect, rng),
    ]
    extra_cells = rng.choice([{}, {"pupil_size": 3.5}, {"lab": "north", "age": 31}])
    has_sample_numbers, rows = rng.random() < 0.2, []
    for event in events:
        frames = range(event.first_frame, event.last_frame + 1)
        spans = (
            [(frames[0], frames[-1])] if is_by_fixation else [(frame, frame) for frame in frames]
        )
        for span in spans:
            row = {key: value for writer in writers for key, value in writer(event, *span).items()}
            rows.append(
                row | extra_cells | ({"sample": 7 * len(rows)} if has_sample_numbers else {})
            )

    columns, delimiter = rng.sample(list(rows[0]), len(rows[0])), rng.choice(",,;\t")
    decimal_mark = rng.choice(".,") if delimiter == ";" else "."
    text = io.StringIO()
    text.write(rng.choice(["", "", "Study 2\n\n"]))
    writer = csv.writer(text, delimiter=delimiter, lineterminator=rng.choice(["\n", "\r\n"]))
    writer.writerow(map(rng.choice([str, str.upper, str.title]), columns))
    for row in rows:
        cells = (row[column] for column in columns)
        writer.writerow(
            str(cell).replace(".", decimal_mark) if isinstance(cell, float) else cell
            for cell in cells
        )
    return text.getvalue()


def _make_identity_writer(dialect, rng):
    video_column = rng.choice(["video", "movie", "stimulus"])
    observer_column = rng.choice(["observer", "subject", "participant"])
    session_column = rng.choice(["session", "block", "condition", "trial", "run"])
    format_video_name = rng.choice(
        [str, str.upper, "{}.mp4".format, lambda video: video.replace("_0", "")]
    )
    is_first_row_only = rng.random() < 0.15

    def write_identity(event, first_frame, _last_frame):
        cells = {}
        if dialect.layout != "viewing":
            cells[video_column] = format_video_name(event.video)
        if dialect.layout == "one":
            cells[observer_column] = event.observer
        if is_first_row_only and first_frame:
            cells = dict.fromkeys(cells, "")
        return cells | {session_column: event.session}

    return write_identity


def _make_time_writer(dialect, rng, is_by_fixation):
    if dialect.clock == "frame":
        base = rng.choice([0, 1])
        if is_by_fixation:
            return lambda _, first, last: {"start_frame": first + base, "end_frame": last + base}
        column = rng.choice(["frame", "frame_index", "frame no"])
        return lambda _, first, _last: {column: first + base}

    unit, per_ms = rng.choice([("s", 1e-3), ("ms", 1), ("us", 1000), ("ns", 10**6)])
    suffix = rng.choice(["", f"_{unit}", f" [{unit}]"])
    column = rng.choice(["start", "onset"] if is_by_fixation else ["time", "timestamp", "t"])
    is_clock_text = not is_by_fixation and rng.random() < 0.15
    has_end = rng.random() < 0.5

    def write_time(event, first_frame, last_frame):
        zero_ms = 600_000 + 9000 * event.session if dialect.clock == "tracker_time" else 0
        # Offset into the frame, so that rounding cannot move a sample to the previous frame.
        start_ms = zero_ms + FRAME_MS * first_frame + (2 if first_frame else 0)
        end_ms = zero_ms + FRAME_MS * (last_frame + 1) - 2
        if is_clock_text:
            return {column: f"{start_ms // 60_000:02d}:{start_ms % 60_000 / 1000:06.3f}"}
        cells = {column + suffix: round(start_ms * per_ms, 6)}
        if is_by_fixation and has_end:
            cells["end" + suffix] = round(end_ms * per_ms, 6)
        elif is_by_fixation:
            cells["duration" + suffix] = round((end_ms - start_ms) * per_ms, 6)
        return cells

    return write_time


def _make_position_writer(dialect, rng):
    is_percent = dialect.space == "video" and rng.random() < 0.2
    template = rng.choice(["{} [%]", "{}_percent"] if is_percent else ["{}", "gaze_{}", "Gaze {}"])
    marking = rng.choice(["empty", "nan", "zero", "validity", "event", "eyes"])
    if (marking, dialect.space) == ("zero", "screen_centre") or (marking == "eyes" and is_percent):
        marking = "nan"
    validity_column, valid, invalid = rng.choice(
        [("valid", 1, 0), ("is_valid", "True", "False"), ("validity", "Valid", "Invalid")]
    )
    event_column, lost_event = (
        rng.choice(["event", "label", "class"]),
        rng.choice(["blink", "Saccade"]),
    )

    def convert_position(x, y):
        left, top = (SCREEN[0] - WIDTH) / 2, (SCREEN[1] - HEIGHT) / 2
        return {
            "video": (100 * x / WIDTH, 100 * y / HEIGHT) if is_percent else (x, y),
            "fractions": (x / WIDTH, y / HEIGHT),
            "bottom_left": (x, HEIGHT - y),
            "screen": (x + left, y + top),
            "screen_centre": (x - WIDTH / 2, HEIGHT / 2 - y),
        }[dialect.space]

    def write_position(event, first_frame, _last_frame):
        position = convert_position(event.x, event.y)
        if marking == "eyes":
            eyes = {
                "left": convert_position(event.x - 4, event.y),
                "right": convert_position(event.x + 4, event.y),
            }
            if first_frame % 3 == 0:
                eyes = {"left": ("", ""), "right": position}
            return {
                f"{axis}_{eye}": value if event.is_valid else ""
                for eye, pair in eyes.items()
                for axis, value in zip("xy", pair, strict=True)
            }
        if not event.is_valid:
            position = {"empty": ("", ""), "nan": ("NaN", "NaN"), "zero": (0, 0)}.get(
                marking, position
            )
        cells = dict(zip(map(template.format, "xy"), position, strict=True))
        if marking == "validity":
            cells[validity_column] = valid if event.is_valid else invalid
        elif marking == "event":
            cells[event_column] = "fixation" if event.is_valid else lost_event
        return cells

    return write_position
