"""A video's length according to its header, for checking gaze before any frame is decoded."""

from avgaze.preprocessing.media.probe import VideoHeader


def get_frame_count(header: VideoHeader) -> int:
    """Return the video's frame count, or 0 if `header` does not determine it."""
    frame_count = len(header.packet_times_us) or header.n_frames
    return frame_count or round((header.duration_s or 0) * (header.fps or 0))


def get_duration_ms(header: VideoHeader) -> float:
    """Return the video's duration in milliseconds, or 0 if `header` does not determine it."""
    times_us = header.packet_times_us
    if len(times_us) > 1:
        return float(times_us[-1] - times_us[0]) / 1000 * len(times_us) / (len(times_us) - 1)
    return 1000 * (header.duration_s or get_frame_count(header) / float(header.fps or 25))
