# The two soft thresholds. Add data.manifest=FILE.
recipe: lvs
space:
  objective.positive: {grid: [0.45, 0.55, 0.65, 0.75]}
  objective.negative: {grid: [0.3, 0.4, 0.5]}
