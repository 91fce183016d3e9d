"""Planners decide which rows share a batch. To add one, start from `Planner` in `base.py`."""
