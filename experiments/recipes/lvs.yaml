# Localizing Visual Sounds the Hard Way (arXiv:2104.02691). Its repository has no training code, so the
# optimiser and the number of epochs are our own choice.
epochs: 20
batch_size: 256
inputs: {use: audio-visual}
encoder: {use: lvs}
objective: {use: soft-thresholds}
planner: {use: random}
evaluator: {use: localization}
optimizer: {name: adam, lr: 1.0e-4, weight_decay: 0, warmup: 0, decay: none}
baseline: {objective.hard_negative: false}
