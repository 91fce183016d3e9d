"""Objectives turn a batch of embeddings into a loss."""
