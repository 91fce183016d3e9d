name: text
seed: 0
epochs: 3
batch_size: 6
data:
  manifest: texts.csv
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
  use: text
  query_prompt: ''
  reference_prompt: ''
encoder:
  use: text
  name: model
  pooling: auto
  max_tokens: 256
shared_encoder: true
objective:
  use: infonce
  temperature: 0.05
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
  warmup: 0.1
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
