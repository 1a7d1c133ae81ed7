"""Optimizers for layers and tables."""
