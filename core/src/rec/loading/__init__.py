"""Reading and parsing ahead of the consumer, in threads or worker processes."""
