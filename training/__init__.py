"""Data loading, saliency models, training, evaluation and scoring.

The modules at this level are the entry points: `train`, `evaluate`, `predict`, `score` and the
public loaders in `batches`. They build on these packages:

- `data`: model inputs, datasets and samplers.
- `scoring`: metrics and scoring protocols. A new metric goes here.
- `models`: the networks and baselines. A new model goes here.
- `weights`: conversion of published checkpoints.
- `engine`: the optimization loop, devices and checkpoints.
- `evaluation`: scoring a trained run and writing its result files.
"""
