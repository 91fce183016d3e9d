# The two radii, in metres. Add data.manifest=FILE.
recipe: minkloc3d
space:
  data.positive_within: {grid: [5, 10, 20]}
  data.negative_beyond: {grid: [15, 25, 50]}
