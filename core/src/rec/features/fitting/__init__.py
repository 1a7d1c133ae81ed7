"""Learning vocabularies, quantiles and statistics from the training data."""
