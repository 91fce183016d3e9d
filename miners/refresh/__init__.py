"""Keeps a planner's negatives up to date while a model trains."""
