"""Hard batches for PyTorch's DataLoader and for sentence-transformers."""
