# Written by `avgaze sync` from params.yaml. Stages that you add are kept.
stages:
  check-settings:
    cmd: avgaze sync --check
    deps:
      - params.yaml
      - avgaze/artifacts
      - avgaze/cli
      - avgaze/config
      - avgaze/core
      - avgaze/filesystem
      - flows
      - avgaze/guards
      - avgaze/lineage
      - avgaze/pipeline
      - preprocessing
      - avgaze/reports
      - avgaze/runtime
      - avgaze/stages
      - training
      - avgaze/verification
      - avgaze/workspace_ops
      - avgaze/config/datasets/demo.yaml
    outs:
      - data/checked.txt:
          cache: false
    meta: {written_by: avgaze sync}
  fetch-demo:
    cmd: avgaze fetch demo
    deps:
      - data/checked.txt
      - avgaze/config/datasets/demo.yaml
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/dataset.py
      - avgaze/config/declaration.py
      - avgaze/config/declaration_loader.py
      - avgaze/config/gaze_declaration.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - preprocessing/fetch
      - preprocessing/media
      - preprocessing/sources
      - preprocessing/splits
      - avgaze/runtime
    outs:
      - data/receipts/demo.json
      - provenance/fetch-demo.json
    meta: {written_by: avgaze sync}
  ingest-demo:
    cmd: avgaze ingest demo
    deps:
      - data/receipts/demo.json
      - avgaze/config/datasets/demo.yaml
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/dataset.py
      - avgaze/config/declaration.py
      - avgaze/config/declaration_loader.py
      - avgaze/config/gaze_declaration.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - preprocessing/fetch
      - preprocessing/gaze
      - preprocessing/ingest
      - preprocessing/media
      - preprocessing/quality
      - preprocessing/shards
      - preprocessing/sources
      - preprocessing/splits
      - avgaze/runtime
    params:
      - datasets.demo
    outs:
      - data/shards/demo
      - provenance/ingest-demo.json
    meta: {written_by: avgaze sync}
  optical-flow-demo:
    cmd: avgaze optical-flow demo
    deps:
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/optical_flow.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - preprocessing/media
      - preprocessing/optical_flow
      - preprocessing/shards
    params:
      - optical_flow
    outs:
      - data/flow/demo
      - provenance/optical-flow-demo.json
    meta: {written_by: avgaze sync}
  train-audio-visual-fold-1:
    cmd: avgaze train audio-visual --fold 1
    deps:
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/model_factory.py
      - training/train.py
      - training/data
      - training/engine
      - training/models
    params:
      - experiments.audio-visual.model
      - experiments.audio-visual.train
      - experiments.audio-visual.training
    outs:
      - runs/audio-visual/fold-1/model.safetensors
      - runs/audio-visual/fold-1/manifest.json
      - runs/audio-visual/fold-1/history.csv
      - provenance/train-audio-visual-fold-1.json
    meta: {written_by: avgaze sync}
  evaluate-audio-visual-fold-1:
    cmd: avgaze evaluate audio-visual --fold 1
    deps:
      - runs/audio-visual/fold-1/model.safetensors
      - runs/audio-visual/fold-1/manifest.json
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/table.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/evaluate.py
      - training/model_factory.py
      - training/data
      - training/engine
      - training/evaluation
      - training/models
      - training/scoring
    params:
      - experiments.audio-visual.test
    outs:
      - runs/audio-visual/fold-1/scores.parquet
      - runs/audio-visual/fold-1/examples.png
      - runs/audio-visual/fold-1/extremes.parquet
      - runs/audio-visual/fold-1/videos.csv
      - runs/audio-visual/fold-1/sound.csv
      - runs/audio-visual/fold-1/evaluation.json
      - provenance/evaluate-audio-visual-fold-1.json
    metrics:
      - runs/audio-visual/fold-1/metrics.json
    meta: {written_by: avgaze sync}
  train-two-stream-fold-1:
    cmd: avgaze train two-stream --fold 1
    deps:
      - data/shards/demo
      - data/flow/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/model_factory.py
      - training/train.py
      - training/data
      - training/engine
      - training/models
    params:
      - experiments.two-stream.model
      - experiments.two-stream.train
      - experiments.two-stream.training
    outs:
      - runs/two-stream/fold-1/model.safetensors
      - runs/two-stream/fold-1/manifest.json
      - runs/two-stream/fold-1/history.csv
      - provenance/train-two-stream-fold-1.json
    meta: {written_by: avgaze sync}
  evaluate-two-stream-fold-1:
    cmd: avgaze evaluate two-stream --fold 1
    deps:
      - runs/two-stream/fold-1/model.safetensors
      - runs/two-stream/fold-1/manifest.json
      - data/shards/demo
      - data/flow/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/table.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/evaluate.py
      - training/model_factory.py
      - training/data
      - training/engine
      - training/evaluation
      - training/models
      - training/scoring
    params:
      - experiments.two-stream.test
    outs:
      - runs/two-stream/fold-1/scores.parquet
      - runs/two-stream/fold-1/examples.png
      - runs/two-stream/fold-1/extremes.parquet
      - runs/two-stream/fold-1/videos.csv
      - runs/two-stream/fold-1/evaluation.json
      - provenance/evaluate-two-stream-fold-1.json
    metrics:
      - runs/two-stream/fold-1/metrics.json
    meta: {written_by: avgaze sync}
  train-centre-fold-1:
    cmd: avgaze train centre --fold 1
    deps:
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/model_factory.py
      - training/train.py
      - training/data
      - training/engine
      - training/models
    params:
      - experiments.centre.model
      - experiments.centre.train
    outs:
      - runs/centre/fold-1/model.safetensors
      - runs/centre/fold-1/manifest.json
      - runs/centre/fold-1/history.csv
      - provenance/train-centre-fold-1.json
    meta: {written_by: avgaze sync}
  evaluate-centre-fold-1:
    cmd: avgaze evaluate centre --fold 1
    deps:
      - runs/centre/fold-1/model.safetensors
      - runs/centre/fold-1/manifest.json
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/table.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/evaluate.py
      - training/model_factory.py
      - training/data
      - training/engine
      - training/evaluation
      - training/models
      - training/scoring
    params:
      - experiments.centre.test
    outs:
      - runs/centre/fold-1/scores.parquet
      - runs/centre/fold-1/examples.png
      - runs/centre/fold-1/extremes.parquet
      - runs/centre/fold-1/videos.csv
      - runs/centre/fold-1/evaluation.json
      - provenance/evaluate-centre-fold-1.json
    metrics:
      - runs/centre/fold-1/metrics.json
    meta: {written_by: avgaze sync}
  train-visual-only-fold-1:
    cmd: avgaze train visual-only --fold 1
    deps:
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/model_factory.py
      - training/train.py
      - training/data
      - training/engine
      - training/models
    params:
      - experiments.visual-only.model
      - experiments.visual-only.train
      - experiments.visual-only.training
    outs:
      - runs/visual-only/fold-1/model.safetensors
      - runs/visual-only/fold-1/manifest.json
      - runs/visual-only/fold-1/history.csv
      - provenance/train-visual-only-fold-1.json
    meta: {written_by: avgaze sync}
  evaluate-visual-only-fold-1:
    cmd: avgaze evaluate visual-only --fold 1
    deps:
      - runs/visual-only/fold-1/model.safetensors
      - runs/visual-only/fold-1/manifest.json
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/table.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/evaluate.py
      - training/model_factory.py
      - training/data
      - training/engine
      - training/evaluation
      - training/models
      - training/scoring
    params:
      - experiments.visual-only.test
    outs:
      - runs/visual-only/fold-1/scores.parquet
      - runs/visual-only/fold-1/examples.png
      - runs/visual-only/fold-1/extremes.parquet
      - runs/visual-only/fold-1/videos.csv
      - runs/visual-only/fold-1/evaluation.json
      - provenance/evaluate-visual-only-fold-1.json
    metrics:
      - runs/visual-only/fold-1/metrics.json
    meta: {written_by: avgaze sync}
  table-scores:
    cmd: avgaze table scores
    deps:
      - runs/fast/fold-1/manifest.json
      - runs/fast/fold-1/videos.csv
      - runs/fast/fold-1/sound.csv
      - runs/fast/fold-1/evaluation.json
      - runs/audio-visual/fold-1/manifest.json
      - runs/audio-visual/fold-1/videos.csv
      - runs/audio-visual/fold-1/sound.csv
      - runs/audio-visual/fold-1/evaluation.json
      - runs/visual-only/fold-1/manifest.json
      - runs/visual-only/fold-1/videos.csv
      - runs/visual-only/fold-1/evaluation.json
      - runs/two-stream/fold-1/manifest.json
      - runs/two-stream/fold-1/videos.csv
      - runs/two-stream/fold-1/evaluation.json
      - runs/centre/fold-1/manifest.json
      - runs/centre/fold-1/videos.csv
      - runs/centre/fold-1/evaluation.json
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/table.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/reports/tables
      - training/scoring
    params:
      - tables.scores
    outs:
      - reports/tables/scores.md
      - reports/tables/scores.csv
      - reports/tables/scores.tex
      - reports/tables/scores.json
      - provenance/table-scores.json
    meta: {written_by: avgaze sync}
  quality-demo:
    cmd: avgaze check demo --out data/checks/demo.json
    deps:
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/gaze_declaration.py
      - avgaze/config/quality.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - preprocessing/media
      - preprocessing/quality
      - preprocessing/shards
    outs:
      - data/checks/demo.json
    meta: {written_by: avgaze sync}
  report:
    cmd: avgaze report
    deps:
      - data/checked.txt
      - params.yaml
      - avgaze/config/datasets/demo.yaml
      - data/checks/demo.json
      - data/shards/demo
      - provenance/ingest-demo.json
      - runs/fast/fold-1/manifest.json
      - runs/fast/fold-1/videos.csv
      - runs/fast/fold-1/sound.csv
      - runs/fast/fold-1/evaluation.json
      - runs/audio-visual/fold-1/manifest.json
      - runs/audio-visual/fold-1/videos.csv
      - runs/audio-visual/fold-1/sound.csv
      - runs/audio-visual/fold-1/evaluation.json
      - runs/visual-only/fold-1/manifest.json
      - runs/visual-only/fold-1/videos.csv
      - runs/visual-only/fold-1/evaluation.json
      - runs/two-stream/fold-1/manifest.json
      - runs/two-stream/fold-1/videos.csv
      - runs/two-stream/fold-1/evaluation.json
      - runs/centre/fold-1/manifest.json
      - runs/centre/fold-1/videos.csv
      - runs/centre/fold-1/evaluation.json
      - runs/fast/fold-1/extremes.parquet
      - provenance/evaluate-fast-fold-1.json
      - runs/fast/fold-1/history.csv
      - provenance/train-fast-fold-1.json
      - runs/audio-visual/fold-1/extremes.parquet
      - provenance/evaluate-audio-visual-fold-1.json
      - runs/audio-visual/fold-1/history.csv
      - provenance/train-audio-visual-fold-1.json
      - runs/visual-only/fold-1/extremes.parquet
      - provenance/evaluate-visual-only-fold-1.json
      - runs/visual-only/fold-1/history.csv
      - provenance/train-visual-only-fold-1.json
      - data/flow/demo/manifest.json
      - provenance/optical-flow-demo.json
      - runs/two-stream/fold-1/extremes.parquet
      - provenance/evaluate-two-stream-fold-1.json
      - runs/two-stream/fold-1/history.csv
      - provenance/train-two-stream-fold-1.json
      - runs/centre/fold-1/extremes.parquet
      - provenance/evaluate-centre-fold-1.json
      - runs/centre/fold-1/history.csv
      - provenance/train-centre-fold-1.json
      - reports/tables/scores.json
      - provenance/table-scores.json
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/dataset.py
      - avgaze/config/declaration.py
      - avgaze/config/declaration_loader.py
      - avgaze/config/experiment.py
      - avgaze/config/gaze_declaration.py
      - avgaze/config/model.py
      - avgaze/config/optical_flow.py
      - avgaze/config/params.py
      - avgaze/config/table.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/lineage
      - preprocessing/media
      - preprocessing/shards
      - avgaze/reports/report.py
      - avgaze/reports/exports
      - avgaze/reports/page
      - avgaze/reports/tables
      - training/scoring
    outs:
      - reports/index.html
      - reports/citations.bib
      - reports/openlineage.jsonl
      - reports/croissant
      - provenance/report.json
    meta: {written_by: avgaze sync}
  train-fast-fold-1:
    cmd: avgaze train fast --fold 1
    deps:
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/model_factory.py
      - training/train.py
      - training/data
      - training/engine
      - training/models
    params:
      - experiments.fast.model
      - experiments.fast.train
      - experiments.fast.training
    outs:
      - runs/fast/fold-1/model.safetensors
      - runs/fast/fold-1/manifest.json
      - runs/fast/fold-1/history.csv
      - provenance/train-fast-fold-1.json
    meta: {written_by: avgaze sync}
  evaluate-fast-fold-1:
    cmd: avgaze evaluate fast --fold 1
    deps:
      - runs/fast/fold-1/model.safetensors
      - runs/fast/fold-1/manifest.json
      - data/shards/demo
      - avgaze/artifacts
      - avgaze/config/base.py
      - avgaze/config/experiment.py
      - avgaze/config/model.py
      - avgaze/config/table.py
      - avgaze/config/yaml_files.py
      - avgaze/core
      - avgaze/filesystem
      - avgaze/guards
      - preprocessing/media
      - preprocessing/shards
      - preprocessing/splits
      - avgaze/runtime
      - training/evaluate.py
      - training/model_factory.py
      - training/data
      - training/engine
      - training/evaluation
      - training/models
      - training/scoring
    params:
      - experiments.fast.test
    outs:
      - runs/fast/fold-1/scores.parquet
      - runs/fast/fold-1/examples.png
      - runs/fast/fold-1/extremes.parquet
      - runs/fast/fold-1/videos.csv
      - runs/fast/fold-1/sound.csv
      - runs/fast/fold-1/evaluation.json
      - provenance/evaluate-fast-fold-1.json
    metrics:
      - runs/fast/fold-1/metrics.json
    meta: {written_by: avgaze sync}
plots:
  - runs/fast/fold-1/history.csv: {x: epoch, y: [train_loss, val_loss], y_label: loss}
  - runs/fast/fold-1/videos.csv: {template: bar_horizontal, x: cc, y: name, y_label: video}
  - runs/fast/fold-1/examples.png
  - runs/audio-visual/fold-1/history.csv: {x: epoch, y: [train_loss, val_loss], y_label: loss}
  - runs/audio-visual/fold-1/videos.csv: {template: bar_horizontal, x: cc, y: name, y_label: video}
  - runs/audio-visual/fold-1/examples.png
  - runs/visual-only/fold-1/history.csv: {x: epoch, y: [train_loss, val_loss], y_label: loss}
  - runs/visual-only/fold-1/videos.csv: {template: bar_horizontal, x: cc, y: name, y_label: video}
  - runs/visual-only/fold-1/examples.png
  - runs/two-stream/fold-1/history.csv: {x: epoch, y: [train_loss, val_loss], y_label: loss}
  - runs/two-stream/fold-1/videos.csv: {template: bar_horizontal, x: cc, y: name, y_label: video}
  - runs/two-stream/fold-1/examples.png
  - runs/centre/fold-1/videos.csv: {template: bar_horizontal, x: cc, y: name, y_label: video}
  - runs/centre/fold-1/examples.png
