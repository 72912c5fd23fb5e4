"""A second device for a machine that has one. Its tensors claim to be on `meta`, but hold real numbers on the CPU.

Like a GPU, it refuses to mix its tensors with the CPU's, and it records each operation that would make the host wait.
"""

import torch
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


class PretendDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.operations = [], 0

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
            self.waits.append(operation)
        if kwargs.get("device") == DEVICE:
            kwargs["device"] = torch.device("cpu")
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
