"""A whole recommender from an event log, and boosted trees as a ranking model."""
