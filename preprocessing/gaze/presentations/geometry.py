"""Conversion of a tracker's coordinates to pixels of the video frame."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration, Rectangle
from avgaze.core.errors import LINE_BREAK, AvgazeError
from avgaze.preprocessing.gaze.presentations.segmentation import LoggedRectangle
from avgaze.preprocessing.gaze.recording import (
    CoordinateSpace,
    FloatPair,
    GazeRecording,
    format_option,
)

PLACEMENT_CHOICES = "centre, fit, stretch or LEFT,TOP,WIDTH,HEIGHT"
_ASPECT_RATIO_TOLERANCE = 0.02
_PHYSICAL_UNITS = ("degrees", "mm", "cm")
_PERCENT_AS_FRACTIONS = ("percent", "fractions")  # A column `x [%]` may hold 0.25 for 25%.
_MAX_DEGREES = 40
_MIN_DISTINCT_POSITIONS = 10
_ORIGIN_DESCRIPTIONS = {
    "top_left": "measured from the top left",
    "bottom_left": "measured from the bottom left",
    "centre": "measured from the centre with y upwards",
}


@dataclass(frozen=True)
class PixelTransform:
    """Expressions that convert the columns `x` and `y` to video pixels, with the physical scale."""

    x: pl.Expr
    y: pl.Expr
    description: str  # The input coordinates, for the summary that `avgaze add` prints.
    width_cm: float | None = None  # The displayed width of the video.
    distance_cm: float | None = None

    def convert_degrees_to_width_fraction(self, degrees: float) -> float | None:
        """Return a visual angle as a fraction of the video's width, or None without a scale."""
        if not (self.width_cm and self.distance_cm):
            return None
        return 2 * self.distance_cm * math.tan(math.radians(degrees) / 2) / self.width_cm


def resolve_coordinate_space(
    recording: GazeRecording, declaration: GazeDeclaration
) -> CoordinateSpace:
    """Return the coordinate space of `recording`, with the overrides from `declaration`."""
    overridable_keys = {"units", "origin", "screen", "screen_cm", "distance_cm"}
    space = replace(
        recording.space, **declaration.model_dump(include=overridable_keys, exclude_none=True)
    )
    for key in ("screen", "screen_cm", "distance_cm"):
        if (value := getattr(space, key)) and not 0.01 <= np.min(value) <= np.max(value) < 1e6:
            fix = f"correct the file, or pass the true value as {format_option(key, 'VALUE')}"
            expected = f"`{key}` of at least 0.01 and below 1,000,000"
            raise AvgazeError(recording.path, expected, str(value), fix)
    if declaration.screen or declaration.placement or space.units in _PHYSICAL_UNITS:
        space = replace(space, on_screen=True)
    _check_units(recording, space, declaration)
    if space.units in ("fractions", "percent") and space.origin == "centre":
        raise AvgazeError(
            recording.path,
            f"pixels, because programs scale {space.units} measured from the centre differently",
            f"{space.units} with the origin at the centre",
            "convert x and y to pixels in a custom reader (--reader FILE.py:FUNCTION)",
        )
    if space.units in _PHYSICAL_UNITS:
        _require_viewing_geometry(recording, space, declaration)
    return space


def _check_units(
    recording: GazeRecording, space: CoordinateSpace, declaration: GazeDeclaration
) -> None:
    """Raise if the values of x and y, or their column names, contradict the position unit."""
    file_units, path = recording.space.units, recording.path
    columns = " and ".join(repr(recording.columns.get(axis, axis)) for axis in "xy")
    if declaration.units:
        is_contradicted = recording.is_plain_table and file_units not in (None, declaration.units)
        if (
            is_contradicted
            and file_units != "fractions"
            and (file_units, declaration.units) != _PERCENT_AS_FRACTIONS
        ):
            expected = f"x and y in {declaration.units}, as `gaze.units` declares"
            actual = f"{file_units}, according to the column names {columns}"
            raise AvgazeError(path, expected, actual, "remove --units, or rename the columns")
        return
    if file_units and not (recording.is_plain_table and file_units in ("fractions", "percent")):
        return
    sample = recording.rows[:: 1 + recording.rows.height // 100_000]
    magnitudes = sample.select(pl.max_horizontal(pl.col("x", "y").abs())).to_series()
    magnitudes = magnitudes.filter(magnitudes > 0)  # Trackers write lost samples as 0, 0.
    if not len(magnitudes):
        return
    unit_range_fraction = (magnitudes <= 1.5).sum() / len(magnitudes)
    if file_units == "fractions" and unit_range_fraction < 0.5:
        fix = f"pass {format_option('units', 'pixels or percent')}"
        actual = f"values up to {magnitudes.to_numpy().max():g}"
        expected = f"fractions from 0 to 1 in {columns}, as the column names state"
        raise AvgazeError(path, expected, actual, fix)
    if file_units != "fractions" and unit_range_fraction >= 0.9:
        raise AvgazeError(
            path,
            f"x and y in {file_units or "the video's pixels"}",
            f"{unit_range_fraction:.0%} of the values within about 0 and 1",
            f"if they are fractions of the video frame, pass {format_option('units', 'fractions')};"
            f"{LINE_BREAK}if they are fractions of the screen, also pass --placement "
            f"{PLACEMENT_CHOICES}.{LINE_BREAK}"
            "PsychoPy's height and norm units must be converted to pixels first",
        )
    # Real gaze in pixels does not stay this close to the origin, even on a small screen.
    limit = _MAX_DEGREES if space.origin == "centre" else 100
    is_near_origin = (magnitudes <= limit).sum() >= 0.98 * len(magnitudes)
    is_confined = is_near_origin and magnitudes.n_unique() >= _MIN_DISTINCT_POSITIONS
    if not file_units and is_confined and space.screen and min(space.screen) >= 4 * limit:
        raise AvgazeError(
            path,
            "pixels of a {:g}x{:g} screen in ".format(*space.screen) + columns,
            f"nearly all values within {limit} of the origin, which suggests percent or degrees",
            f"pass {format_option('units', 'percent, degrees, mm, cm or pixels')}",
        )


def _require_viewing_geometry(
    recording: GazeRecording, space: CoordinateSpace, declaration: GazeDeclaration
) -> None:
    """Raise unless `space` has every value needed to convert its physical units to pixels."""
    required_options = {"screen": "WxH", "screen_cm": "WxH"}
    if space.units == "degrees":
        required_options["distance_cm"] = "D"
    missing_keys = [key for key in required_options if not getattr(space, key)]
    options = [format_option(key, required_options[key]) for key in missing_keys]
    if space.units == "degrees" and space.origin != "centre":
        missing_keys.append("origin")
        condition = "if the angles are measured from the screen's centre with y upwards"
        options.append(f"{format_option('origin', 'centre')}, {condition}")
    elif not declaration.origin and not recording.space.on_screen:
        missing_keys.append("origin")
        options.append(format_option("origin", "top-left, bottom-left or centre"))
    if missing_keys:
        raise AvgazeError(
            recording.path,
            f"the viewing geometry, which is needed to convert {space.units} to pixels",
            f"positions in {space.units}, but no usable value for {', '.join(missing_keys)}",
            f"pass {f',{LINE_BREAK}'.join(options)}",
        )


def _convert_to_pixels(
    axis: int, space: CoordinateSpace, get_screen_size: Callable[[], FloatPair]
) -> pl.Expr:
    position = pl.col("xy"[axis])
    if space.units in ("fractions", "percent"):
        return position * (get_screen_size()[axis] / (100 if space.units == "percent" else 1))
    if space.units not in _PHYSICAL_UNITS or not space.screen_cm:
        return position
    if space.units == "degrees":
        # An angle of 90 degrees or more, such as 999 for a lost sample, never meets the screen.
        position = pl.when(position.abs() < 90).then(position.radians().tan() * space.distance_cm)
    return position * (
        get_screen_size()[axis] / space.screen_cm[axis] / (10 if space.units == "mm" else 1)
    )


def build_pixel_transform(
    subject: str,
    space: CoordinateSpace,
    declaration: GazeDeclaration,
    logged_rectangle: LoggedRectangle | None,
    get_video_size: Callable[[], FloatPair],
) -> PixelTransform:
    """Return the transform from the coordinates in `space` to pixels of the video.

    `subject` names the file in errors. `logged_rectangle` is the video's position on the screen
    according to the file. `get_video_size` probes the video, so it is called only if needed.
    """
    x, y, units = pl.col("x"), pl.col("y"), space.units or "pixels"
    origin = _ORIGIN_DESCRIPTIONS[space.origin]
    if (space.on_screen, units, space.origin) == (False, "pixels", "top_left"):
        return PixelTransform(x, y, f"pixels of the video frame, {origin}")
    video_size = get_video_size()

    def get_screen_size() -> FloatPair:
        if screen_size := space.screen if space.on_screen else video_size:
            return screen_size
        if units in ("fractions", "percent") and declaration.placement == "stretch":
            return video_size
        fix = f"pass {format_option('screen', 'WIDTHxHEIGHT')}"
        actual = f"{units} on the screen, with no screen size in the file or the declaration"
        raise AvgazeError(subject, "the screen's size in pixels", actual, fix)

    left, top, width, height = rectangle = (
        _locate_video_on_screen(
            subject, space, declaration, logged_rectangle, video_size, get_screen_size
        )
        if space.on_screen
        else (0, 0, *video_size)
    )
    x, y = (_convert_to_pixels(axis, space, get_screen_size) for axis in (0, 1))
    if space.origin == "bottom_left":
        y = get_screen_size()[1] - y
    elif space.origin == "centre":
        x, y = x + get_screen_size()[0] / 2, get_screen_size()[1] / 2 - y
    description = f"{units} of the video frame, {origin}"
    if space.on_screen:
        description = f"{units} of the screen, {origin}; the video fills the screen"
    if space.on_screen and (space.screen or units == "pixels"):
        screen_text = "a {:g}x{:g}".format(*space.screen) if space.screen else "the"
        rectangle_text = "{2:g}x{3:g} with its top left corner at ({0:g}, {1:g})".format(*rectangle)
        description = f"{units} of {screen_text} screen, {origin}; the video is {rectangle_text}"
    has_scale = space.on_screen and (space.screen or declaration.placement == "stretch")
    width_cm = None
    if has_scale and space.screen_cm:
        width_cm = width * space.screen_cm[0] / get_screen_size()[0]
    return PixelTransform(
        (x - left) * (video_size[0] / width),
        (y - top) * (video_size[1] / height),
        description,
        width_cm,
        space.distance_cm,
    )


def _locate_video_on_screen(
    subject: str,
    space: CoordinateSpace,
    declaration: GazeDeclaration,
    logged_rectangle: LoggedRectangle | None,
    video_size: FloatPair,
    get_screen_size: Callable[[], FloatPair],
) -> Rectangle:
    """Return the rectangle, in screen pixels, in which the video was displayed."""
    placement = declaration.placement
    if isinstance(placement, tuple):
        return placement
    if logged_rectangle and not placement:
        return (
            logged_rectangle[0],
            logged_rectangle[1],
            logged_rectangle[2] or video_size[0],
            logged_rectangle[3] or video_size[1],
        )
    if not placement:
        screen_size = space.screen
        has_same_aspect_ratio = (
            screen_size
            and abs(screen_size[0] * video_size[1] / (screen_size[1] * video_size[0]) - 1)
            < _ASPECT_RATIO_TOLERANCE
        )
        if screen_size != video_size and not (space.is_video_area and has_same_aspect_ratio):
            screen_text = " on a {:g}x{:g} screen".format(*screen_size) if screen_size else ""
            raise AvgazeError(
                subject,
                f"the position of the {video_size[0]:g}x{video_size[1]:g} video{screen_text}",
                "gaze in screen coordinates, with no video position in the file or the declaration",
                f"pass {format_option('placement', PLACEMENT_CHOICES)}"
                + ("" if screen_size else ", and --screen WxH"),
            )
        placement = "stretch"
    width, height = get_screen_size()
    if placement == "stretch":
        return 0, 0, width, height
    scale = min(width / video_size[0], height / video_size[1]) if placement == "fit" else 1
    displayed_size = video_size[0] * scale, video_size[1] * scale
    return (width - displayed_size[0]) / 2, (height - displayed_size[1]) / 2, *displayed_size
