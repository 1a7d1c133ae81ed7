"""Finds Alibaba's pyfg, and takes turns with it."""

import importlib
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

import rec
from rec_tzrec.fg_json.dialect import FARM_HASH_SWITCH, Json

_REMEDY = "Install the pyfg wheel that TorchEasyRec uses, which is not on PyPI, or set fg_engine: builtin."

_turn = threading.Lock()
"""The choice of hash holds for the whole process, so one call runs at a time."""


def _renew_turn() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_renew_turn)


def import_pyfg() -> Any:
    try:
        pyfg = importlib.import_module("pyfg")
    except ImportError as error:
        what = "pyfg is not installed" if error.name == "pyfg" else f"pyfg cannot be imported ({error})"
        raise rec.RecError(what, where="data.fg_engine", remedy=_REMEDY) from None
    if not hasattr(pyfg, "FgArrowHandler"):
        raise rec.RecError(
            "the pyfg that is installed has no FgArrowHandler, so it is not Alibaba's feature generator. "
            "The package of that name on PyPI is an unrelated client for FortiGate firewalls",
            where="data.fg_engine",
            remedy=f"Run pip uninstall pyfg. {_REMEDY}",
        )
    return pyfg


class Handler:
    """A graph of features in pyfg. It has threads of its own, and so serves only the process that made it."""

    def __init__(self, config: Json, threads: int, *, bucketize_only: bool, farm_hash: bool) -> None:
        self._pyfg, self._farm_hash = import_pyfg(), farm_hash
        with _turn:
            self._choose_hash()
            try:
                self._handler = self._pyfg.FgArrowHandler(config, threads, bucketize_only=bucketize_only)
            except (RuntimeError, ValueError) as error:
                raise rec.RecError(f"pyfg refused the features: {error}") from None
        weakref.finalize(self, _dispose, self._handler, os.getpid())

    def process(self, columns: Mapping[str, pa.Array]) -> Any:
        with _turn:
            self._choose_hash()
            outputs, status = self._handler.process_arrow(dict(columns))
        if not status.ok():
            raise rec.RecError(f"pyfg refused the batch: {status.message()}")
        return outputs

    def _choose_hash(self) -> None:
        if self._farm_hash:
            self._pyfg.set_env(FARM_HASH_SWITCH, "true")
        else:
            self._pyfg.unset_env(FARM_HASH_SWITCH)


def _dispose(handler: Any, owner: int) -> None:
    if os.getpid() == owner:
        handler.reset_executor()
