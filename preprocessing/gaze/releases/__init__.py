"""One gaze reader for each published dataset's format."""
