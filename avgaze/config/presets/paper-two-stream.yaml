# The three tables of Bak et al., on DIEM and UCF-Sports: 16 trainings, each for a GPU.
# docs/reference/configuration.md explains each setting. After adding or removing an entry,
# run `avgaze sync`.
preset: paper-two-stream

datasets:
  diem_original: {split: {val_share: 0}}  # All 64 videos train.
  ucf_sports: {}

optical_flow: {method: deepflow, width: 320, height: 240, bound_px: 20}

# The paper gives no training schedule. This one has not been tuned.
experiments:
  ssnet:
    model: {name: two_stream, variant: ssnet, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  tsnet:
    model: {name: two_stream, variant: tsnet, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsavgnet:
    model: {name: two_stream, variant: stsavgnet, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsmaxnet-2:
    model: {name: two_stream, variant: stsmaxnet, fuse_after: 2, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsmaxnet-3:
    model: {name: two_stream, variant: stsmaxnet, fuse_after: 3, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsmaxnet-4:
    model: {name: two_stream, variant: stsmaxnet, fuse_after: 4, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsmaxnet-5:
    model: {name: two_stream, variant: stsmaxnet, fuse_after: 5, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsmaxnet-6:
    model: {name: two_stream, variant: stsmaxnet, fuse_after: 6, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsmaxnet-7:
    model: {name: two_stream, variant: stsmaxnet, fuse_after: 7, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsconvnet-2:
    model: {name: two_stream, variant: stsconvnet, fuse_after: 2, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsconvnet-3:
    model: {name: two_stream, variant: stsconvnet, fuse_after: 3, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsconvnet-4:
    model: {name: two_stream, variant: stsconvnet, fuse_after: 4, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsconvnet-5:
    model: {name: two_stream, variant: stsconvnet, fuse_after: 5, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsconvnet-6:
    model: {name: two_stream, variant: stsconvnet, fuse_after: 6, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsconvnet-7:
    model: {name: two_stream, variant: stsconvnet, fuse_after: 7, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  stsconvnet-star:
    model: {name: two_stream, variant: stsconvnet, low_resolution_copies: true, weights: deepnet}
    train: [diem_original]
    test: [diem_original]
    test_whole: [ucf_sports]
    training: {epochs: 50, clips_per_segment: 3, batch_size: 2, learning_rate: 0.00001, keep: last}
  gbvs: {model: {name: gbvs}, test: [diem_original], test_whole: [ucf_sports]}
  sr: {model: {name: sr}, test: [diem_original], test_whole: [ucf_sports]}
  pqft: {model: {name: pqft}, test: [diem_original], test_whole: [ucf_sports]}

tables:
  fusion-layers:
    title: sAUC by fusion layer, on DIEM
    rows:
      Conv2: {STSMaxNet: stsmaxnet-2, STSConvNet: stsconvnet-2}
      Conv3: {STSMaxNet: stsmaxnet-3, STSConvNet: stsconvnet-3}
      Conv4: {STSMaxNet: stsmaxnet-4, STSConvNet: stsconvnet-4}
      Conv5: {STSMaxNet: stsmaxnet-5, STSConvNet: stsconvnet-5}
      Conv6: {STSMaxNet: stsmaxnet-6, STSConvNet: stsconvnet-6}
      Conv7: {STSMaxNet: stsmaxnet-7, STSConvNet: stsconvnet-7}
    metrics: [sauc]
    compare_with: stsconvnet-5
    published: [bak-1]

  diem:
    title: Two-stream networks and other models, on DIEM
    rows:
      SSNet: ssnet
      TSNet: tsnet
      STSAvgNet: stsavgnet
      STSMaxNet: stsmaxnet-5
      STSConvNet: stsconvnet-5
      STSConvNet*: stsconvnet-star
      GBVS: gbvs
      SR: sr
      PQFT: pqft
    datasets: [diem_original]
    metrics: [auc_judd, auc_borji, sauc, cc, nss, chi2, ncc]
    compare_with: stsconvnet-star
    published: [bak-2]

  ucf-sports:
    title: STSConvNet* trained on DIEM and other models, on all of UCF-Sports
    rows: {GBVS: gbvs, SR: sr, PQFT: pqft, STSConvNet*: stsconvnet-star}
    datasets: [ucf_sports]
    metrics: [auc_judd, auc_borji, sauc, cc, nss, chi2, ncc]
    compare_with: stsconvnet-star
    published: [bak-3]
