name: stored
seed: 0
epochs: 3
batch_size: 4
data:
  manifest: pairs.csv
  columns: {}
  holdout: auto
  val_share: 0.1
  test_share: 0.1
  split_seed: 0
  positive_within: 0.0
  negative_beyond: null
  slices: null
  verdicts: reviewed.csv
  otherwise: negative
inputs:
  use: images
  size: 4
  query_size: null
  shift: 0
  augmentation: none
encoder:
  use: small
  width: 2
  depth: 1
  dimensions: 4
shared_encoder: true
objective:
  use: infonce
  temperature: 0.07
  learn_temperature: true
  smoothing: 0.1
planner:
  use: dss
  k: null
  pool: null
  switch_epoch: 1
  refresh_every: 3
  warmup: random
evaluator:
  use: retrieval
  match_within: 0.0
  average_precision: false
growth: null
optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.01
  warmup: 0.025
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
