"""The gaze data model, its readers, and alignment of gaze to frames."""
