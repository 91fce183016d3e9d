name: images
seed: 1
epochs: 2
batch_size: 6
data:
  manifest: pictures.csv
  columns: {}
  holdout: none
  val_share: 0.25
  test_share: 0.25
  split_seed: 0
  positive_within: 0.0
  negative_beyond: null
  slices: null
  verdicts: null
  otherwise: negative
inputs:
  use: images
  size: 32
  query_size: null
  shift: 2
  augmentation: none
encoder:
  use: timm
  name: test_resnet
  pretrained: false
  options:
    channels:
    - 4
    - 4
    - 4
    - 4
    stem_width: 4
shared_encoder: true
objective:
  use: infonce
  temperature: 0.07
  learn_temperature: true
  smoothing: 0.1
planner:
  use: graph
  group: 16
  pool: 8
  jitter: 0.5
  memory: 0.5
  patience: 2
  per_identity: null
  switch_epoch: 2
  refresh_every: 1
  index: exact
evaluator:
  use: retrieval
  match_within: 0.0
  average_precision: false
growth: null
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.5
  warmup: 0.05
  decay: cosine
  step_at: 0.75
  clip_value: null
hardware:
  precision: auto
  loader_workers: null
  cpus_per_worker: null
  gpus_per_worker: null
  autoscaling: false
baseline:
  planner.use: random
