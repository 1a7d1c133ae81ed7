"""Writing a new plugin's package."""
