"""Intervals for metrics, and for their differences between models, from a bootstrap over clusters of rows."""

from rec_tools.bootstrap.estimate import Estimate, Interval
from rec_tools.bootstrap.resampling import Bootstrap, estimate_mean

__all__ = ["Bootstrap", "Estimate", "Interval", "estimate_mean"]
