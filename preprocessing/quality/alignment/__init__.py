"""The audit of spatial and temporal alignment between gaze and video."""
