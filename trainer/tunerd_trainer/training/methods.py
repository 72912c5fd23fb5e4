"""What is trained, and what is handed to the user: an adapter or the whole denoiser."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any, Protocol

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tunerd_trainer.context import RunContext
from tunerd_trainer.data.randomness import Purpose, generator
from tunerd_trainer.models.layout import INDEX, without_variant
from tunerd_trainer.problems import refusal


class Method(Protocol):
    def load(self, context: RunContext) -> nn.Module:
        """The denoiser on its device, with `requires_grad` on exactly what is trained."""

    def weights(self, denoiser: nn.Module) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""

    def export(self, context: RunContext, weights: Path, target: Path) -> None:
        """Writes a checkpoint's `weights` file into the folder `target`, as diffusers loads it."""


class Lora:
    def load(self, context: RunContext) -> nn.Module:
        lora, placement = context.spec.lora, context.placement
        denoiser: nn.Module = context.model.load(
            context.model.layout.family.denoiser, placement.compute, placement.device
        )
        layers = adapted_layers(denoiser, list(lora.targets))
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=layers), denoiser
        )
        for index, (name, weight) in enumerate(self.weights(denoiser).items()):
            weight.data = weight.data.to(placement.trained)
            if ".lora_A." in name:  # PEFT's distribution, but from the run's seed and alike on every device.
                bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
                values = generator(context.spec.seed, Purpose.ADAPTER, index).uniform(-bound, bound, weight.shape)
                weight.data.copy_(torch.from_numpy(values).float())
        return denoiser

    def weights(self, denoiser: nn.Module) -> dict[str, Tensor]:
        return {name: weight for name, weight in denoiser.named_parameters() if weight.requires_grad}

    def export(self, context: RunContext, weights: Path, target: Path) -> None:
        # Loaders that find no alpha take it to be the rank, so the scale goes into the weights.
        scale, prefix = context.spec.lora.alpha / context.spec.lora.rank, context.model.layout.family.denoiser
        tensors = {
            f"{prefix}.{name.replace('.default.', '.')}": tensor * scale if ".lora_B." in name else tensor
            for name, tensor in load_file(weights).items()
        }
        save_file(tensors, target / "pytorch_lora_weights.safetensors", {"format": "pt"})


class Full:
    def load(self, context: RunContext) -> nn.Module:
        placement = context.placement
        denoiser: nn.Module = context.model.load(
            context.model.layout.family.denoiser, placement.trained, placement.device
        )
        return denoiser.requires_grad_(True)

    def weights(self, denoiser: nn.Module) -> dict[str, Tensor]:
        return denoiser.state_dict()

    def export(self, context: RunContext, weights: Path, target: Path) -> None:
        layout = context.model.layout
        family = layout.family
        others = layout.files_of(*(part for part in family.parts if part != family.denoiser))
        for name in [*others, f"{family.denoiser}/config.json"]:
            # A shard keeps its name, because its index lists it.
            copy = target / (name if "-of-" in name else without_variant(name))
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(context.model.folder / name, copy)
        _link_or_copy(weights, target / family.denoiser / "diffusion_pytorch_model.safetensors")
        unused: dict[str, Any] = {
            name: [None, None]
            for name, value in layout.index.items()
            if isinstance(value, list) and name not in family.parts
        }
        (target / INDEX).write_text(json.dumps({**layout.index, **unused}, indent=2))


METHODS: dict[str, Method] = {"lora": Lora(), "full": Full()}


def adapted_layers(denoiser: nn.Module, targets: list[str]) -> list[str]:
    """PEFT ignores a target that matches nothing as long as another matches. Here each must."""
    layers = [name for name, module in denoiser.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    matches = {target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in targets}
    if unmatched := [target for target, names in matches.items() if not names]:
        endings = {".".join(name.split(".")[-2 if name[-1].isdigit() else -1 :]) for name in layers}
        reason = f"No linear or convolution layer of this model is named {' or '.join(unmatched)}."
        raise refusal(
            "LORA_TARGET_UNMATCHED", reason, f"Choose from: {', '.join(sorted(endings))}.", field="lora.targets"
        )
    return sorted({name for names in matches.values() for name in names})


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
