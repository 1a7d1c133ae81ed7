"""Tracks runs in MLflow. The hooks write a journal in `model_dir`, and another process sends it."""
