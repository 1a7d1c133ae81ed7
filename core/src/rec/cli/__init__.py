"""The rec command."""
