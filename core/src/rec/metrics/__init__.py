"""Exact metrics whose state merges over batches and ranks."""
