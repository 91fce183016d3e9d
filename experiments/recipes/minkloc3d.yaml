# MinkLoc3D (arXiv:2011.04530), with the radii of the Oxford benchmark.
epochs: 40
batch_size: 32
data: {positive_within: 10, negative_beyond: 50}
inputs: {use: clouds}
encoder: {use: minkloc3d}
objective: {use: triplet, mining: batch-hard}
planner: {use: random, smallest: 4}
growth: {}
evaluator: {use: places}
optimizer: {name: adam, weight_decay: 1.0e-3, warmup: 0, decay: step}
baseline: {objective.mining: random, growth: null}
