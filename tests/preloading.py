"""What the fork server does once, so that no rank or command that it starts has to."""

import gc
import importlib
import os

import numba

import rec

LIBRARIES = [
    "pytest",
    "pandas",  # Arrow imports it when it first makes an array from a list.
    "torch._dynamo",
    "torch.distributed.run",
    "torchrec.distributed.planner",
    "rec.checkpoint.tensor_files",  # The core imports this and the next three only when it trains.
    "rec.embedding.lookups",
    "rec.train.trainer",
    "rec.train.warm_start.start",
    "rec.cli.main",
    "rec_csv",
    "rec_parquet",
    "rec_models.rank.deepfm",
]

for name in rec.__all__:
    getattr(rec, name)
for name in LIBRARIES:
    importlib.import_module(name)
numba.njit(lambda: 0)()  # The first kernel of a process loads the compiler, even from the cache.
os.fsync = os.fstat  # As in conftest.py.
gc.freeze()  # A collection would copy every page that the forks share.
