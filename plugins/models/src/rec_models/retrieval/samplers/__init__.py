"""The built-in samplers of negatives."""
