"""Planners decide which rows share a batch."""
