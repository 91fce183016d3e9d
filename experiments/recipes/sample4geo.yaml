# Sample4Geo (arXiv:2303.11851) at CVUSA's sizes: ground panoramas against satellite tiles.
epochs: 40
batch_size: 128
inputs: {use: images, size: 384, query_size: [140, 768], resize: squash, augmentation: panorama}
encoder: {use: timm, name: convnext_base.fb_in22k_ft_in1k_384}
objective: {use: infonce}
planner: {use: dss, warmup: gps}
optimizer: {clip_value: 100}
baseline: {planner.use: random}
