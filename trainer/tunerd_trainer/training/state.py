"""A learner's state as plain tensors and JSON, keyed by parameter name. No pickle."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunerd_trainer.training.step import Learner


@dataclass(frozen=True)
class Snapshot:
    weights: dict[str, Tensor]
    optimizer_tensors: dict[str, Tensor]
    values: dict[str, Any]  # JSON, in which {"tensor": key} stands for one of `optimizer_tensors`.


def take_snapshot(learner: Learner) -> Snapshot:
    """Copies to the host, so that training can go on while the copy is written."""
    tensors: dict[str, Tensor] = {}

    def encode(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return {"value": value}
        tensors[key] = _on_host(value)
        return {"tensor": key, "on_host": value.device.type == "cpu"}

    state = {
        name: {key: encode(f"{name}/{key}", value) for key, value in learner.optimizer.state[parameter].items()}
        for name, parameter in learner.parameters.items()
        if parameter in learner.optimizer.state
    }
    weights = {name: _on_host(weight) for name, weight in learner.weights.items()}
    return Snapshot(weights, tensors, {"optimizer": state, "scaler": learner.scaler.state_dict()})


def restore_snapshot(learner: Learner, snapshot: Snapshot) -> None:
    def decode(entry: dict[str, Any], device: torch.device) -> Any:
        if "value" in entry:
            return entry["value"]
        return snapshot.optimizer_tensors[entry["tensor"]].to("cpu" if entry["on_host"] else device, copy=True)

    restore_weights(learner.weights, snapshot.weights)
    # Not `load_state_dict`, which casts the state to its parameter's dtype.
    for name, state in snapshot.values["optimizer"].items():
        parameter = learner.parameters[name]
        learner.optimizer.state[parameter] = {key: decode(entry, parameter.device) for key, entry in state.items()}
    learner.scaler.load_state_dict(snapshot.values["scaler"])


@torch.no_grad()
def restore_weights(live: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    for name, weight in live.items():
        weight.copy_(saved[name])


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
