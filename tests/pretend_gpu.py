"""A GPU that is only pretended: tensors stay in host memory, and their storages are marked as CUDA's.

It refuses what CUDA refuses, such as an operation on tensors of both devices, and it notes each call that
would make the host wait for the device. It runs none of CUDA's kernels, and it has no streams.
"""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rec.runtime.ranks import local_device

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

# These give the host a value, or a tensor whose shape depends on values.
READS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__contains__"),
    *("equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "bincount"),
    *("unique", "unique_consecutive"),
}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
TAKES_BOTH_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}


class DeviceError(Exception):
    """CUDA would have refused this."""


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        """Each call that waited for all the device's work, as `file:line name`."""
        self.backward_passes = 0
        self._is_in_backward = False

    def holds(self, tensor):
        # Autograd makes gradients out of this mode's sight, so in backward an unmarked tensor is the GPU's.
        return getattr(_storage(tensor), "is_on_gpu", self._is_in_backward)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if function is Tensor.backward:
            return self._backward(args[0])
        tensors = _tensors((args, kwargs))
        is_on_gpu = any(map(self.holds, tensors))
        if name == "copy_" or (name == "__setitem__" and not _tensors(args[1])):
            is_on_gpu = self.holds(args[0])
            non_blocking = name == "copy_" and (kwargs.get("non_blocking") or any(args[2:]))
            if self.holds(tensors[-1]) != is_on_gpu and not non_blocking:
                self._wait(name)
        elif is_on_gpu and name not in TAKES_BOTH_DEVICES:
            self._check(name, args, kwargs, tensors)
        if kwargs.get("device") is not None and name != "_parse_to":
            was_on_gpu, is_on_gpu = is_on_gpu, torch.device(kwargs["device"]).type == "cuda"
            if is_on_gpu:
                kwargs["device"] = CPU
            if name in ("tensor", "as_tensor") and is_on_gpu != was_on_gpu:
                self._wait(name)
                function = torch.tensor  # It always copies.
        result = function(*args, **kwargs)
        for tensor in _tensors(result):
            if not hasattr(_storage(tensor), "is_on_gpu") and all(tensor is not each for each in tensors):
                _storage(tensor).is_on_gpu = is_on_gpu and not tensor.is_meta
        return result

    def event(self):
        """Waiting for an event leaves the device busy only if more work was queued after it."""

        def record():
            event.passes = self.backward_passes

        def synchronize():
            if event.passes == self.backward_passes:
                self._wait("synchronize")

        event = SimpleNamespace(record=record, synchronize=synchronize)
        return event

    def _attribute(self, getter, tensor):
        value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and self.holds(tensor):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        if name == "grad" and value is not None:
            _storage(value).is_on_gpu = self.holds(tensor)
        return value

    def _move(self, name, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        if name != "to":
            device, dtype, non_blocking = torch.device(name), None, kwargs.get("non_blocking")
        elif args and isinstance(args[0], Tensor):
            device, dtype, non_blocking = CUDA if self.holds(args[0]) else CPU, args[0].dtype, False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        to_gpu = self.holds(tensor) if device is None else device.type == "cuda"
        crosses = to_gpu != self.holds(tensor)
        if crosses and not non_blocking:
            self._wait(f"copy to {device.type}")
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        _storage(moved).is_on_gpu = to_gpu
        return moved

    def _backward(self, loss):
        """`Tensor.backward` would run hooks and autograd functions outside this mode."""
        self.backward_passes += 1
        self._is_in_backward, seed = True, torch.ones_like(loss)
        try:
            with self:
                torch.autograd.graph._engine_run_backward(
                    (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
                )
        finally:
            self._is_in_backward = False

    def _check(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__"):
            raise DeviceError(f"{_caller()}: NumPy cannot read a tensor on the GPU")
        if name in INDEXING and self.holds(args[0]):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            fills = name == "__setitem__" and not isinstance(args[2], Tensor)
            if any(self._index_waits(index, fills=fills and len(indices) == 1) for index in indices):
                self._wait(name)
            tensors = _tensors((args[0], args[2:]))
        # A single number on the host is passed to a kernel as an argument.
        if any(tensor.ndim and not self.holds(tensor) and not tensor.is_meta for tensor in tensors):
            raise DeviceError(f"{_caller()}: {name} was given tensors on both the GPU and the CPU")
        repeats = args[1] if len(args) > 1 else kwargs.get("repeats", args[0] if args else None)
        if (
            name in READS
            or name == "new_tensor"
            or (name == "where" and len(args) + len(kwargs) == 1)
            or (name == "repeat_interleave" and torch.is_tensor(repeats) and "output_size" not in kwargs)
            or (name in ("arange", "zeros", "ones", "empty", "full") and tensors)
        ):
            self._wait(name)

    def _index_waits(self, index, *, fills):
        if isinstance(index, slice):
            return any(map(self.holds, _tensors([index.start, index.stop])))
        if not isinstance(index, Tensor):
            return hasattr(index, "__len__")  # A list or an array is copied to the device.
        if not self.holds(index):
            return index.ndim > 0
        return not fills if index.dtype == torch.bool else index.ndim == 0

    def _wait(self, name):
        self.waits.append(f"{_caller()} {name}")


@contextmanager
def pretend_gpu():
    """In this block, rec finds one GPU. FBGEMM has no kernels for it, so tables must be `data_parallel`."""
    gpu = PretendGpu()
    group_by_device = torch._C._group_tensors_by_device_and_dtype

    def group_on_gpu(*args, **kwargs):
        return {(CUDA, dtype): group for (_, dtype), group in group_by_device(*args, **kwargs).items()}

    stand_ins = {
        "torch.cuda.get_device_properties": lambda _: SimpleNamespace(total_memory=2**34),
        "torch.cuda.mem_get_info": lambda _: (2**34, 2**34),
        "torch.cuda.Event": gpu.event,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.random.fork_rng": partial(_fork_host_rng, torch.random.fork_rng),
        "torch._C._group_tensors_by_device_and_dtype": group_on_gpu,
    }
    with ExitStack() as stack:
        for target, stand_in in stand_ins.items():
            stack.enter_context(patch(target, stand_in))
        for name, module in list(sys.modules.items()):
            # The process group, which `rec.runtime` makes, stays gloo's.
            is_user = name.startswith("rec") and not name.startswith("rec.runtime")
            if is_user and vars(module).get("local_device") is local_device:
                stack.enter_context(patch.object(module, "local_device", lambda: CUDA))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*Disabling autocast")
        yield stack.enter_context(gpu)


def _fork_host_rng(fork_rng, devices=None, **options):
    return fork_rng([], **options)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _caller():
    """The nearest line of the stack that is neither in this file nor in a library."""
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__ or "site-packages" in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
