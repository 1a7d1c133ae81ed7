"""Feature generation: from Arrow columns to ids and numbers."""
