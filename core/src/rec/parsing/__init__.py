"""From Arrow columns to a model's batch."""
