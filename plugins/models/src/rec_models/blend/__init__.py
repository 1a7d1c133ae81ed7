"""A retrieval model that fuses the lists of others by rank."""
