# Batch-hard triplets on letters in 16 typefaces. Test characters are never seen in training.
epochs: 16
batch_size: 64
data: {manifest: "builtin:glyphs"}
inputs: {use: images, size: 32, shift: 2}
encoder: {use: small, width: 16, depth: 3}
objective: {use: triplet, mining: batch-hard, normalize: true}
planner: {use: random}
optimizer: {lr: 2.0e-3, weight_decay: 0.1, warmup: 0.05}
baseline: {objective.mining: random}
