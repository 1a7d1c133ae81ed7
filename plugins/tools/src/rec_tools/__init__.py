"""Commands that prepare data for rec."""
