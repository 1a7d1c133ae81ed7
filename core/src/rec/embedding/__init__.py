"""Embedding tables: their layout, look-ups, storage and placement."""
