"""Pipeline stages that combine preprocessing and training."""
