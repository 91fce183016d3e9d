# A start for your own pictures: pairs, or single pictures with labels.
batch_size: 64
inputs: {use: images, fallback_size: 224, shift: 8}
encoder: {use: timm, name: resnet18.a1_in1k}
planner: {use: graph}
optimizer: {lr: 3.0e-4, warmup: 0.05}
