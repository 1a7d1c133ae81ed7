"""HSTU over a history with actions and times (Zhai et al., 2024), and the models that are built on it."""
