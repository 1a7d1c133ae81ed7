"""The built-in feature types, one to a file."""
