"""`rec compare`: exports on the same rows, or what finished runs have measured."""
