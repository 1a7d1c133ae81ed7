"""Retrieval models."""
