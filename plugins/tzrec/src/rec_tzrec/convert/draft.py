"""What the conversion of a model works on."""

from dataclasses import dataclass

from rec_tzrec.convert.block import Block, Options
from rec_tzrec.convert.features import Features
from rec_tzrec.convert.groups import Groups
from rec_tzrec.convert.locations import Locations


@dataclass(frozen=True)
class Draft:
    """The two blocks of the config that bear on a model, and the parts of the job that it may add to."""

    model_config: Block
    data_config: Block
    locations: Locations
    data: Options
    features: Features
    groups: Groups
