"""Saliency metrics, scoring protocols and prediction files. Nothing here imports PyTorch.

To add a metric called `name`:

- Add `name` to `MetricName` in `avgaze.config.table`.
- Add a method `compute_<name>` to `metrics.MapComparison`. It scores a batch of NumPy arrays or
  torch tensors, and gives the maps that `is_uniform` marks the score of a uniform map.
- Add its range to `intervals.METRIC_BOUNDS`, and its column heading to `METRIC_NAMES` in
  `avgaze.reports.tables.score_table`.
- Define it in docs/reference/metrics.md.

To add a protocol, subclass `protocols.VideoScorer` and add it to `protocols.SCORERS` and its name
to `ProtocolName` in `avgaze.config.experiment`.
"""
