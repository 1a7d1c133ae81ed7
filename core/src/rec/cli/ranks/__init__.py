"""Running a command on several ranks."""
