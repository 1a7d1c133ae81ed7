"""Exact metrics, whose values do not depend on how rows are divided into batches and ranks."""
