"""Segmentation of a recording into presentations. A presentation is one playback of one video."""
