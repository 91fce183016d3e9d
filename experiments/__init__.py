"""Data, recipes, the training loop, evaluation and reports: everything in a run but where it runs."""
