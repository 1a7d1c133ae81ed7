"""`rec serve`."""
