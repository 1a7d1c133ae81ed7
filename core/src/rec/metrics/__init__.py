"""The contract of a metric, and how its states are gathered over batches, slices and ranks."""
