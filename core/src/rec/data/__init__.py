"""From a source's rows to batches, and from results to a sink."""
