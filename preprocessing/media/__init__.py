"""Probing, decoding and encoding of video, audio and images."""
