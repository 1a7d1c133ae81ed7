"""Retrieval: its job block, its catalogue, and its tasks for two towers and for models without gradients."""
