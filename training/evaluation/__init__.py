"""Evaluation of a trained run.

`scoring_loop` predicts and scores the test frames, also under the perturbed audio of
`audio_ablation`. `visualization` and `extreme_frames` draw examples, and `result_files` writes the
outputs. The metrics themselves are in `avgaze.training.scoring`.
"""
