"""Running a job's features over a batch of columns."""
