# The triplet margin.
recipe: glyphs
set: {epochs: 8}
space:
  objective.margin: {grid: [0.05, 0.1, 0.2, 0.4, 0.8]}
