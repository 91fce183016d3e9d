"""`hardneg audit`: how many mined negatives are in fact matches, and which.

`start` writes a new audit's files, with the pairs that `draw` chooses and their `items`. `folder` keeps the verdicts
of people and of a `judge`, and `findings` reports on them.
"""
