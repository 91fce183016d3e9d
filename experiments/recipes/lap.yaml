# One-to-one negatives by linear assignment, with a pair loss. A batch is 16 positive and 16 negative pairs.
extends: glyphs
epochs: 6
objective: {use: pair}
planner: {use: assignment, refresh_every: 2}
baseline: {planner.noise: 1.0e+6}
