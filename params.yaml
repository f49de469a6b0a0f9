# Simulated data and shrunken models: a few minutes on two cores, with nothing to download.
# docs/reference/configuration.md explains each setting. After adding or removing an entry,
# run `avgaze sync`.
preset: demo

datasets:
  demo:
    frames: {max_height: 256, jpeg_quality: 85}
    split: {folds: 3, seed: 0}

optical_flow:
  method: dis
  width: 128
  height: 96
  bound_px: 8

tables:
  scores:
    title: Gaze that follows the sounding object
    rows:
      Fast: fast
      Audio-visual: audio-visual
      Visual only: visual-only
      STSConvNet: two-stream
      Centre: centre
    compare_with: audio-visual

experiments:
  fast:
    model:
      name: fast
      encoder: tiny
      encoder_weights: random
      frame_width: 224
      frame_height: 168
      readouts: 2
    train: [demo]
    test: [demo]
    folds: [1]
    training:
      seed: 0
      epochs: 3
      clips_per_segment: 24
      batch_size: 8
      learning_rate: 0.02
      schedule: cosine
      keep: last
      cpu_threads: 2

  audio-visual:
    model:
      name: audio_visual
      frame_size: 96
      width: 0.125
      audio_width: 0.25
      blocks: [1, 1, 1]
    train: [demo]
    test: [demo]
    folds: [1]
    training:
      seed: 0
      epochs: 5
      clips_per_segment: 12
      batch_size: 8
      learning_rate: 0.005
      schedule: cosine
      cpu_threads: 2  # Fixed, because the last digits of the weights depend on it.

  visual-only:
    model:
      name: audio_visual
      variant: visual_only
      frame_size: 96
      width: 0.125
      blocks: [1, 1, 1]
    train: [demo]
    test: [demo]
    folds: [1]
    training:
      seed: 0
      epochs: 5
      clips_per_segment: 12
      batch_size: 8
      learning_rate: 0.005
      schedule: cosine
      cpu_threads: 2

  two-stream:
    model:
      name: two_stream
      frame_width: 64
      frame_height: 48
      width: 0.0625
    train: [demo]
    test: [demo]
    folds: [1]
    training:
      seed: 0
      epochs: 6
      clips_per_segment: 12
      batch_size: 8
      learning_rate: 0.001
      schedule: cosine
      cpu_threads: 2

  centre:
    model: {name: centre}
    train: [demo]
    test: [demo]
    folds: [1]
