"""Finds hard negatives among all the references: search, filters, caps and assignment."""
