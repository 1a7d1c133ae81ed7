"""From an interaction log to training rows."""
