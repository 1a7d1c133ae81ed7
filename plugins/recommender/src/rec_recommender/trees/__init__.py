"""Gradient-boosted trees as a ranking model."""

from rec_recommender.trees.boosting import BoostingTask, LightGBM

__all__ = ["BoostingTask", "LightGBM"]
