"""What the schedules that fall toward a floor share."""

from pydantic import NonNegativeFloat

from rec import BaseLR, RecError


class FallingLR(BaseLR):
    class Config(BaseLR.Config):
        min_lr: NonNegativeFloat = 0.0
        """The lowest value to which the learning rate may fall."""

    def __init__(self, config: Config, lr: float) -> None:
        super().__init__(config, lr)
        if config.min_lr > lr:
            raise RecError(f"it is above the optimizer's lr of {lr}", where="min_lr", remedy="Lower it.")
