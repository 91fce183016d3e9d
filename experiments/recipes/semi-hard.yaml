# Triplets whose negative lies just beyond the positive, from a pool that is refreshed every 4 epochs.
extends: glyphs
objective: {mining: semi-hard, swap: false}
planner: {use: semi-hard, refresh_every: 4}
baseline: {objective.mining: random, planner.use: random}
