"""Generation of `dvc.yaml` from `params.yaml`."""
