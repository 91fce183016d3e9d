# The quick start: given a satellite tile, find the relief tile of the same place.
epochs: 32
batch_size: 64
data:
  manifest: builtin:earth
inputs: {use: images, size: 16, shift: 4}
encoder: {use: small}
shared_encoder: false
objective: {use: infonce}
planner: {use: graph}
optimizer: {lr: 1.5e-3, weight_decay: 0.3, warmup: 0.03}
baseline: {planner.use: random}
