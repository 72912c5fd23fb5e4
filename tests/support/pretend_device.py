"""A second device for a machine that has one. Its tensors claim to be on `meta`, but hold real numbers on the CPU.

Like a GPU, it refuses to mix its tensors with the CPU's, and it records who makes the host wait.
"""

import traceback
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("meta")
COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class OnDevice(torch.Tensor):
    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset(), "dtype": real.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, real.shape, device=DEVICE, **layout)
        tensor.real_tensor = real
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.real_tensor!r})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise AssertionError(f"{operation} used the device outside PretendDevice, or from another thread")


class _FromPython(TorchFunctionMode):
    """torch drops Python's numbers on their way to `meta`. Here they are copied from the host, as to a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*tree_map_only(OnDevice, OnDevice.cpu, args), **kwargs | {"device": "cpu"}).to(DEVICE)
        if function is torch.Tensor.__setitem__ and isinstance(args[0], OnDevice) and isinstance(args[2], int | float):
            args = (*args[:2], args[0].new_full((), args[2]))
        return function(*args, **kwargs)


class PretendDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.operations, self._from_python = [], 0, _FromPython()

    def __enter__(self):
        self._from_python.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._from_python.__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        placed = [each for each in tensors if isinstance(each, OnDevice)]
        if any(each.is_meta and not isinstance(each, OnDevice) for each in tensors):
            return operation(*args, **kwargs)  # A skeleton, which is truly on `meta`.
        target = kwargs.get("device") or (args[0].device if operation in COPIES else DEVICE if placed else None)
        strays = [each for each in tensors if not isinstance(each, OnDevice) and each.ndim]
        if placed and strays and operation not in COPIES and "index" not in str(operation):
            raise RuntimeError(f"{operation} mixes the device with a CPU tensor of shape {list(strays[0].shape)}")
        if target == DEVICE and kwargs.get("generator"):
            raise RuntimeError(f"{operation} draws on the device from a CPU generator")
        crosses = operation in COPIES and tensors[-1].device != target
        is_blocking = not (kwargs.get("non_blocking") or (len(args) == 3 and args[2] is True))
        if (crosses and is_blocking) or (placed and operation == torch.ops.aten._local_scalar_dense.default):
            self.waits.append(_caller())
        if kwargs.get("device") == DEVICE:
            kwargs["device"] = torch.device("cpu")
        if operation is torch.ops.aten._conj.default:  # Its result is only marked as conjugate, which would be lost.
            operation = torch.ops.aten.conj_physical.default
        self.operations += bool(placed)
        originals = {id(each.real_tensor): each for each in placed}
        real_args, real_kwargs = tree_map_only(OnDevice, lambda each: each.real_tensor, (args, kwargs))
        result = operation(*real_args, **real_kwargs)
        if target != DEVICE:
            return result
        return tree_map(lambda each: self._placed(each, originals) if isinstance(each, torch.Tensor) else each, result)

    @staticmethod
    def _placed(real, originals):
        return originals[id(real)] if id(real) in originals else OnDevice(real)


def _caller():
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next(file for file in files if "torch" not in file.parts and file != Path(__file__))
