# Ranks answers among frozen candidate lists, as in Audio-Visual Scene-Aware Dialog (arXiv:1901.09107).
extends: text
data: {holdout: dialog}
evaluator: {use: candidates}
