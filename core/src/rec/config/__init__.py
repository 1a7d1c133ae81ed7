"""Blocks of options, the YAML document that holds them, and their mistakes."""
