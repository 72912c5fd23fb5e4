"""A `TrainState` as plain tensors and tagged JSON, keyed by parameter name. No pickle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tunerd_trainer.core.imports import import_torchao
from tunerd_trainer.engine.schedule_free import AVERAGE
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.placement import HOST

Read = Callable[[str], Tensor]

# The spec, the step and the machine decide these, so they are not saved in a checkpoint.
SETTINGS = ("params", "lr", "betas", "beta1", "beta2", "weight_decay", "triton")
# A schedule-free optimizer's average is saved as the weights, so that every reader of a checkpoint gets the result.
# The parameter's own value takes the average's place in the optimizer's state, under this key.
TRAINING_POINT = "training_point"


@dataclass(frozen=True)
class Snapshot:
    weights: dict[str, Tensor]
    optimizer_tensors: dict[str, Tensor]
    values: dict[str, Any]  # JSON, in which {"tensor": key} stands for one of `optimizer_tensors`.
    fetch: Callable[[str, Tensor], Tensor] = lambda key, tensor: tensor  # Gives a tensor unsharded, on the host.

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.weights | self.optimizer_tensors

    @property
    def size(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())

    def copied(self) -> "Snapshot":
        """A copy in host memory, so that training can continue while it is written."""
        weights, others = (
            {key: self.fetch(key, tensor) for key, tensor in part.items()}
            for part in (self.weights, self.optimizer_tensors)
        )
        return Snapshot(weights, others, self.values)


def ema_key(name: str) -> str:
    return f"{name}/ema"


def weights_of(state: TrainState) -> Snapshot:
    """Only the weights and their EMA, which is all that an export or a validation reads."""
    ema = state.ema.tensors if state.ema else {}
    tensors = {ema_key(name): state.distribution.as_saved(name, tensor) for name, tensor in ema.items()}
    return Snapshot(state.weights, tensors, {}, state.distribution.fetch)


def snapshot_of(state: TrainState) -> Snapshot:
    """The snapshot shares the state's tensors, so the next step changes it. `copied` gives a stable one."""
    tensors: dict[str, Tensor] = {}
    optimizer, training_point, parameters = state.optimizer, state.training_point, {}
    for name, parameter in state.parameters.items():
        if parameter in optimizer.state:
            saved = dict(optimizer.state[parameter])
            if saved.pop(AVERAGE, None) is not None:
                saved[TRAINING_POINT] = training_point[name]
            own: dict[str, Tensor] = {}
            parameters[name] = _encode(saved, name, own)
            tensors |= {key: state.distribution.as_saved(name, tensor) for key, tensor in own.items()}
    tensors |= weights_of(state).optimizer_tensors
    # Some optimizers keep running state in their groups. None depends on the group, so a fork may group anew.
    group = optimizer.param_groups[0]
    values = {
        "parameters": parameters,
        "group": _encode({key: value for key, value in group.items() if key not in SETTINGS}, "group", tensors),
        "scaler": state.scaler.state_dict(),
    }
    return Snapshot(state.weights, tensors, values, state.distribution.fetch)


@torch.no_grad()
def restore_optimizer(state: TrainState, values: dict[str, Any], read: Read) -> None:
    """`values` are those of a `Snapshot`, and `read` gives its `optimizer_tensors`. Restore its weights first."""
    device = next(iter(state.parameters.values())).device

    def decode(value: Any) -> Any:
        return _decode(value, lambda key: state.distribution.own_part(read(key)), device)

    # Not `load_state_dict`, which casts the state to its parameter's dtype.
    for name, saved in values["parameters"].items():
        parameter = state.parameters[name]
        state.optimizer.state[parameter] = own = decode(saved)
        if TRAINING_POINT in own:
            own[AVERAGE] = parameter.clone()
            parameter.copy_(own.pop(TRAINING_POINT))
    for group in state.optimizer.param_groups:
        group.update(decode(values["group"]))
    state.scaler.load_state_dict(values["scaler"])


@torch.no_grad()
def restore_weights(
    live: dict[str, Tensor], read: Read, own_part: Callable[[Tensor], Tensor] = lambda whole: whole
) -> None:
    for name, weight in live.items():
        if isinstance(weight, DTensor):
            weight.to_local().copy_(own_part(read(name)))
        else:
            weight.copy_(read(name))


def _encode(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor) and type(value).__module__.startswith("torchao.optim."):  # Moments in 8 or 4 bits.
        names, extras = value.__tensor_flatten__()  # type: ignore[attr-defined]
        parts = {name: getattr(value, name) for name in names}
        module = type(value).__module__.rpartition(".")[2]
        return {"torchao": [module, type(value).__name__], "parts": _encode([parts, extras], key, tensors)}
    if isinstance(value, Tensor):
        tensors[key] = value
        return {"tensor": key, "on_host": value.device == HOST and not value.ndim}  # Step counts stay there.
    if isinstance(value, dict):
        return {"dict": {name: _encode(item, f"{key}/{name}", tensors) for name, item in value.items()}}
    if isinstance(value, list | tuple):
        tag = "size" if isinstance(value, torch.Size) else type(value).__name__
        return {tag: [_encode(item, f"{key}/{index}", tensors) for index, item in enumerate(value)]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    return value


def _decode(value: Any, read: Read, device: torch.device) -> Any:
    match value:
        case {"torchao": [module, name], "parts": parts}:
            state_class = getattr(getattr(import_torchao().optim, module), name)
            return state_class.__tensor_unflatten__(*_decode(parts, read, device))
        case {"tensor": key, "on_host": on_host}:
            return read(key).to(HOST if on_host else device, copy=True)
        case {"dict": items}:
            return {name: _decode(item, read, device) for name, item in items.items()}
        case {"list": items}:
            return [_decode(item, read, device) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, read, device) for item in items)
        case {"size": items}:
            return torch.Size(items)
        case {"dtype": name}:
            return getattr(torch, name)
    return value
