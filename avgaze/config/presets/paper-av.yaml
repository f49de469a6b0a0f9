# Both tables of Ning et al., on the six STAViS copies: 18 trainings, each for a large GPU.
# Three more train `fast`, which is our own.
# docs/reference/configuration.md explains each setting. After adding or removing an entry,
# run `avgaze sync`.
preset: paper-av

# The whole published training lists train, so no video validates.
datasets:
  avad: {split: {val_share: 0}}
  coutrot1: {split: {val_share: 0}}
  coutrot2: {split: {val_share: 0}}
  diem: {split: {val_share: 0}}
  etmd: {split: {val_share: 0}}
  summe: {split: {val_share: 0}}

experiments:
  full:
    model: {name: audio_visual, variant: full, visual_weights: kinetics,
      audio_weights: soundnet}
    train: [avad, coutrot1, coutrot2, diem, etmd, summe]
    test: [avad, coutrot1, coutrot2, diem, etmd, summe]
    folds: [1, 2, 3]
    protocol: stavis
    training: {epochs: 50, batch_size: 128, learning_rate: 0.0001, targets: shipped, keep: last}

  visual-only:
    model: {name: audio_visual, variant: visual_only, visual_weights: kinetics,
      audio_weights: soundnet}
    train: [avad, coutrot1, coutrot2, diem, etmd, summe]
    test: [avad, coutrot1, coutrot2, diem, etmd, summe]
    folds: [1, 2, 3]
    protocol: stavis
    training: {epochs: 50, batch_size: 128, learning_rate: 0.0001, targets: shipped, keep: last}

  inner-product:
    model: {name: audio_visual, variant: inner_product, visual_weights: kinetics,
      audio_weights: soundnet}
    train: [avad, coutrot1, coutrot2, diem, etmd, summe]
    test: [avad, coutrot1, coutrot2, diem, etmd, summe]
    folds: [1, 2, 3]
    protocol: stavis
    training: {epochs: 50, batch_size: 128, learning_rate: 0.0001, targets: shipped, keep: last}

  concatenate-fusion:
    model: {name: audio_visual, variant: concatenate_fusion, visual_weights: kinetics,
      audio_weights: soundnet}
    train: [avad, coutrot1, coutrot2, diem, etmd, summe]
    test: [avad, coutrot1, coutrot2, diem, etmd, summe]
    folds: [1, 2, 3]
    protocol: stavis
    training: {epochs: 50, batch_size: 128, learning_rate: 0.0001, targets: shipped, keep: last}

  no-spatial-attention:
    model: {name: audio_visual, variant: no_spatial_attention, visual_weights: kinetics,
      audio_weights: soundnet}
    train: [avad, coutrot1, coutrot2, diem, etmd, summe]
    test: [avad, coutrot1, coutrot2, diem, etmd, summe]
    folds: [1, 2, 3]
    protocol: stavis
    training: {epochs: 50, batch_size: 128, learning_rate: 0.0001, targets: shipped, keep: last}

  no-temporal-attention:
    model: {name: audio_visual, variant: no_temporal_attention, visual_weights: kinetics,
      audio_weights: soundnet}
    train: [avad, coutrot1, coutrot2, diem, etmd, summe]
    test: [avad, coutrot1, coutrot2, diem, etmd, summe]
    folds: [1, 2, 3]
    protocol: stavis
    training: {epochs: 50, batch_size: 128, learning_rate: 0.0001, targets: shipped, keep: last}

  # avgaze's own model, which is not in the paper.
  fast:
    model: {name: fast, encoder: base}
    train: [avad, coutrot1, coutrot2, diem, etmd, summe]
    test: [avad, coutrot1, coutrot2, diem, etmd, summe]
    folds: [1, 2, 3]
    protocol: stavis
    training: {epochs: 20, clips_per_segment: 4, batch_size: 32, learning_rate: 0.005,
      schedule: cosine, targets: shipped, keep: last}

tables:
  ablations:
    title: The audio-visual network and its ablations
    rows:
      Visual Model: visual-only
      AV Inner-Product: inner-product
      Concatenate Fusion: concatenate-fusion
      Proposed (w/o SA): no-spatial-attention
      Proposed (w/o TA): no-temporal-attention
      Proposed: full
    compare_with: full
    published: [ning-1]

  comparison:
    title: The audio-visual network and other models
    rows: {Proposed: full, Fast (ours): fast}
    published: [ning-2, later-models]
