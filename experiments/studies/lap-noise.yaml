# The factor on the assignment's noise schedule.
recipe: lap
set: {epochs: 4}
space:
  planner.noise: {grid: [0.1, 1, 10, 1000]}
early_stopping: none  # the noise is highest early on, so early scores mislead
