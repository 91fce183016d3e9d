"""Recipes: the settings of a run, and how a user's files and overrides become one."""
