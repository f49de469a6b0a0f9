"""Parsers for the export formats of eye trackers.

`reader.read_gaze_files` is the entry point. It reads each file with the first matching entry of
`format_detection.TRACKER_FORMATS`, or as a table if there is none.

To support a new format, add a module with a detector `is_<format>` and a parser `read_<format>`,
and register both in `TRACKER_FORMATS`. Each takes a `TrackerFile`, and the parser returns a
`GazeRecording`; `luebeck` is the shortest example. Add the format's file extension to
`file_selection.GAZE_SUFFIX`, and describe it in docs/reference/tracker-exports.md.
An export that is a single table with a header needs no parser, only a
dialect: see the package `dialects`.
"""
