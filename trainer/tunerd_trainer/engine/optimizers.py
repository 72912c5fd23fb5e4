"""Builds each optimizer that a spec can name. A library is imported only if it is used."""

import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tunerd_proto.v1 import OptimizerSpec
from tunerd_trainer.core.imports import import_bitsandbytes, import_torchao
from tunerd_trainer.engine.schedule_free import ScheduleFreeAdamW


def build_optimizer(spec: OptimizerSpec, weights: list[Tensor], *more_groups: list[Tensor]) -> Optimizer:
    settings = {"lr": spec.learning_rate, "weight_decay": spec.weight_decay, "betas": tuple(spec.betas)}
    optimizer: Optimizer = BUILDERS[spec.name](weights, **settings)
    for group in more_groups:
        optimizer.add_param_group({"params": group})
    return optimizer


def set_learning_rates(optimizer: Optimizer, rates: Sequence[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], Tensor):  # A compiled optimizer would be compiled again for each new number.
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _optimi(name: str, weights: list[Tensor], **settings: Any) -> Any:
    import optimi  # It adds Kahan summation for bf16 weights.

    return getattr(optimi, name)(weights, **settings, triton=_runs_triton(weights[0].device))


def _runs_triton(device: torch.device) -> bool:
    """By default, optimi would try Triton on any GPU, even with no C compiler to build Triton's launcher."""
    has_tools = importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc"))
    return bool(device.type == "cuda" and has_tools and torch.cuda.get_device_capability(device) >= (8, 0))


def _torchao(name: str, weights: list[Tensor], **settings: Any) -> Any:
    return getattr(import_torchao().optim, name)(weights, **settings, bf16_stochastic_round=True)


def _adafactor(weights: list[Tensor], betas: object, **settings: Any) -> Any:
    # A step is scaled by the larger of eps[1] and the weight's RMS. At the usual 1e-3, zero weights barely move.
    return torch.optim.Adafactor(weights, **settings, eps=(None, 1.0))


def _prodigy(weights: list[Tensor], **settings: Any) -> Any:
    from prodigyopt import Prodigy

    with redirect_stdout(None):  # Prodigy prints a notice. Its authors advise both options for diffusion models.
        return Prodigy(weights, **settings, use_bias_correction=True, safeguard_warmup=True)


BUILDERS: dict[str, Callable[..., Any]] = {
    "adamw": lambda weights, **settings: torch.optim.AdamW(weights, **settings, fused=True),
    "adamw-bf16": partial(_optimi, "AdamW", eps=1e-8),
    "adamw8bit-torchao": partial(_torchao, "AdamW8bit"),
    "adamw4bit-torchao": partial(_torchao, "AdamW4bit"),
    "adamw8bit-bnb": lambda weights, **settings: import_bitsandbytes().optim.AdamW8bit(weights, **settings),
    "lion": partial(_optimi, "Lion"),
    "adafactor": _adafactor,
    "prodigy": _prodigy,
    "adamw-schedule-free": ScheduleFreeAdamW,
}
