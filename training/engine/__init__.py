"""The optimization loop, checkpoints, devices and distributed training."""
