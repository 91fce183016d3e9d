"""Builds or loads a model, and embeds data with it."""
