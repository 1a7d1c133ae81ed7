"""What the built-in types of feature are made of."""
