"""Making a query comparable with a history's items."""

from torch import nn


def query_projection(query_width: int, item_width: int) -> nn.Module:
    """[rows, query_width] to [rows, item_width]. A query of the items' width is left as it is."""
    return nn.Identity() if query_width == item_width else nn.Linear(query_width, item_width, bias=False)
