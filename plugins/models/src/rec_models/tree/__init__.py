"""Retrieval by walking down a tree of the items. Begin with `task.py`."""
