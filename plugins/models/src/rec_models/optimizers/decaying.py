"""The option that the optimizers with a torch form share."""

from pydantic import NonNegativeFloat

from rec import BaseOptimizer


class DecayingConfig(BaseOptimizer.Config):
    weight_decay: NonNegativeFloat = 0.0
    """L2 regularization: each step adds this share of every weight to its gradient. Above 0, the optimizer is
    not fused on embedding tables."""
    # FBGEMM's kernels visit only the rows that a batch looks up, and most ignore this or decouple it.
