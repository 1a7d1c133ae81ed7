"""One rank's pass over a source: its share, its order, and how far it has come."""
