# 32 real videos with real gaze, sized for two cores.
# docs/reference/configuration.md explains each setting. After adding or removing an entry,
# run `avgaze sync`.
preset: small

datasets:
  mufvet:
    videos: ["011", "012", "021", "022", "025", "053", "071"]
    frames: {max_height: 256, jpeg_quality: 85}
    split:
      test: ["025", "053"]
      val: ["022"]
  hevc:
    videos: [BQSquare, BQTerrace, BasketballDrill, BasketballDrillText, BasketballDrive,
      BasketballPass, BlowingBubbles, ChinaSpeed, Couple, Female, FourPeople, Johnny, Lee, Male,
      PeopleOnStreet, RaceHorsesC, RaceHorsesD, Simo, SlideEditing, SlideShow, Traffic, Vidyo1,
      Vidyo3, Vidyo4, Yan]
    frames: {max_height: 256, jpeg_quality: 85}
    split:
      test: [BasketballPass, BQSquare, BlowingBubbles, FourPeople, Johnny]
      val: [BasketballDrive, RaceHorsesC, RaceHorsesD]

optical_flow:
  method: dis
  width: 320
  height: 240
  bound_px: 20

tables:
  scores:
    title: The seven test videos of mufvet and hevc
    rows:
      Fast: fast
      Audio-visual: audio-visual
      STSConvNet: two-stream
      Centre: centre
      Uniform: uniform
      SR: sr
      PQFT: pqft
      GBVS: gbvs
      Half of the observers: observers
    pooled: true
    metrics: [cc, nss, sim, auc_judd, sauc, kld]
    compare_with: centre

experiments:
  fast:
    model: {name: fast}
    train: [mufvet, hevc]
    test: [mufvet, hevc]
    folds: [1]
    training:
      seed: 0
      epochs: 3
      clips_per_segment: 8
      min_steps: 300
      batch_size: 8
      learning_rate: 0.01
      schedule: cosine
      keep: last
      train_on_val: true

  audio-visual:
    model:
      name: audio_visual
      visual_weights: imagenet
      # So few videos cannot train a ResNet, and its features overfit them without dropout.
      freeze_visual: true
      feature_dropout: 0.75
      frame_size: 224
      map_size: 56
      loss_weights: [1, 4, 1]
    train: [mufvet, hevc]
    test: [mufvet, hevc]
    folds: [1]
    training:
      seed: 0
      epochs: 8
      clips_per_segment: 6
      batch_size: 8
      learning_rate: 0.01
      schedule: cosine
      keep: last

  two-stream:
    model:
      name: two_stream
      frame_width: 128
      frame_height: 96
      width: 0.125
    train: [mufvet, hevc]
    test: [mufvet, hevc]
    folds: [1]
    training:
      seed: 0
      epochs: 8
      clips_per_segment: 8
      batch_size: 8
      learning_rate: 0.0003
      schedule: cosine

  centre:
    model: {name: centre}
    train: [mufvet, hevc]
    test: [mufvet, hevc]
    folds: [1]

  uniform: {model: {name: uniform}, test: [mufvet, hevc]}
  sr: {model: {name: sr}, test: [mufvet, hevc]}
  pqft: {model: {name: pqft}, test: [mufvet, hevc]}
  gbvs: {model: {name: gbvs}, test: [mufvet, hevc]}
  observers: {model: {name: observers}, test: [mufvet, hevc]}
