# A start for your own text: pairs, or single texts with labels.
epochs: 3
batch_size: 64
inputs: {use: text}
encoder: {use: text, name: sentence-transformers/all-MiniLM-L6-v2}
objective: {use: infonce, temperature: 0.05}
planner: {use: graph}
optimizer: {lr: 5.0e-5, warmup: 0.1}
