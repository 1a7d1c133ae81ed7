"""Commands that prepare and size jobs, and reports on their runs."""
