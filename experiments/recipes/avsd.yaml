# Ranks answers among frozen candidate lists, as in Audio-Visual Scene-Aware Dialog (arXiv:1901.09107).
extends: text
data: {holdout: dialog}
planner: {use: dss, switch_epoch: 2, refresh_every: 1}
evaluator: {use: candidates}
