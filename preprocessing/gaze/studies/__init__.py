"""Assembly of a study, which is all of a dataset's recordings, into gaze for each video."""
