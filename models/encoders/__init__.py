"""Encoders turn pictures, texts, point clouds and sounds into embeddings."""
