"""From a source of rows to a job that runs."""
