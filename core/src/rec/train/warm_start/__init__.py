"""Starting a run from an earlier one's weights."""
