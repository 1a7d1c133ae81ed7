"""What a run saves, and how it is found and read again."""
