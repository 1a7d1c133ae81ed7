"""Semantic ids: a few codes for each item, from its vector."""
