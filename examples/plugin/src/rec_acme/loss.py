"""A loss for counts."""

import rec


class Poisson(rec.BaseLoss):
    """The model gives the log of a rate. The score is the rate: the count to expect."""

    kind = "value"
    label_range = rec.LabelRange(low=0)
    default_metrics = ("mse", "mae")

    def predictions(self, outputs):
        return outputs[:, 0].exp()

    def per_row(self, outputs, labels):
        return outputs[:, 0].exp() - labels * outputs[:, 0]
