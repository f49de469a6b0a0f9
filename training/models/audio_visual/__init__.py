"""The audio-visual network of Ning et al. and its backbones."""
