"""Retrieval models that are fitted by counting, with no gradients."""
