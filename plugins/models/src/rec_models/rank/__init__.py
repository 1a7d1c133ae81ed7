"""Models that score a row for one task."""
