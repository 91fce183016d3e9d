# How many neighbours DSS should bring, from how long a list, how often, and from when.
recipe: earth
set: {planner.use: dss, epochs: 16}
space:
  planner.k: {choice: [8, 32, 64]}
  planner.pool: {choice: [32, 64, 128]}
  planner.refresh_every: {choice: [1, 2, 4]}
  planner.switch_epoch: {choice: [2, 4, 6]}
trials: 12
