"""The saliency models.

To add a model to avgaze:

- Subclass `base.SaliencyNetwork` in a new module here, or `base.SaliencyModel` if it needs no
  gradient descent. `two_stream` is a complete example.
- Define its settings in `avgaze.config.model`, and add them to `ModelSettings`. Override
  `uses_audio`, `needs_flow` and `published_weights` there if they apply; the pipeline reads them.
- Construct it in `avgaze.training.model_factory.build_model`, and list any Hugging Face weights in
  `iter_hub_weights`.
- Give it a caveat in `avgaze.artifacts.run_manifest.describe_model_caveat` unless it is a paper's
  model, cite it in avgaze/reports/exports/references.yaml, and describe it in
  docs/reference/models.md.

A user's own model needs none of this: `custom` loads it from a file in the workspace.

The names of attributes that hold parameters, buffers or submodules are keys in each run's
model.safetensors, so renaming one makes existing runs unreadable.
"""
