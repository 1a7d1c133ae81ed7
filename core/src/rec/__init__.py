"""Train recommendation models on PyTorch and TorchRec.

The public names are those in `__init__.pyi`, `rec.nn`, `rec.task` and `rec.testing`.
Each loads on first use.
"""

import lazy_loader

from rec.runtime.openmp import limit_spinning as _limit_spinning

_limit_spinning()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
