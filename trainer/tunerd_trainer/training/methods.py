"""What is trained, and what is handed to the user: an adapter or the whole denoiser."""

import json
import math
import shutil
from pathlib import Path
from typing import Any, Protocol

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.randomness import Purpose, generator
from tunerd_trainer.files import link_or_copy
from tunerd_trainer.models.layout import INDEX, without_variant
from tunerd_trainer.problems import refusal
from tunerd_trainer.training.lora_layer import make_lean
from tunerd_trainer.training.placement import Placement


class Method(Protocol):
    def base_dtype(self, placement: Placement) -> torch.dtype:
        """The dtype in which the base model is loaded."""

    def adapt(self, denoiser: nn.Module, spec: RunSpec, placement: Placement) -> None:
        """Gives a frozen denoiser the weights to train, with `requires_grad` on exactly those."""

    def weights(self, denoiser: nn.Module) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""

    def export(self, context: RunContext, weights: Path, target: Path) -> None:
        """Writes a checkpoint's `weights` file into the folder `target`, as diffusers loads it."""


class Lora:
    def base_dtype(self, placement: Placement) -> torch.dtype:
        return placement.compute

    def adapt(self, denoiser: nn.Module, spec: RunSpec, placement: Placement) -> None:
        targets = list(spec.lora.targets)
        _require_matches(denoiser, targets)
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=spec.lora.rank, lora_alpha=spec.lora.alpha, target_modules=targets), denoiser
        )
        make_lean(denoiser)
        for index, name in enumerate(self.weights(denoiser)):
            layer: Any = denoiser.get_submodule(name.removesuffix(".weight")).to(placement.trained)
            if ".lora_A." in name:  # PEFT's distribution, but from the run's seed and alike on every device.
                bound = 1 / math.sqrt(math.prod(layer.weight.shape[1:]))
                values = generator(spec.seed, Purpose.ADAPTER, index).uniform(-bound, bound, layer.weight.shape)
                layer.weight.data.copy_(torch.from_numpy(values).float())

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
    def base_dtype(self, placement: Placement) -> torch.dtype:
        return placement.trained

    def adapt(self, denoiser: nn.Module, spec: RunSpec, placement: Placement) -> None:
        denoiser.requires_grad_(True)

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
        link_or_copy(weights, target / family.denoiser / "diffusion_pytorch_model.safetensors")
        unused: dict[str, Any] = {
            name: [None, None]
            for name, value in layout.index.items()
            if isinstance(value, list) and name not in family.parts
        }
        (target / INDEX).write_text(json.dumps({**layout.index, **unused}, indent=2))


METHODS: dict[str, Method] = {"lora": Lora(), "full": Full()}


def _require_matches(denoiser: nn.Module, targets: list[str]) -> None:
    """PEFT ignores a target that matches nothing as long as another matches. Here each must."""
    is_layer = {name: isinstance(module, nn.Linear | nn.Conv2d) for name, module in denoiser.named_modules() if name}
    kinds = {
        target: {layer for name, layer in is_layer.items() if f".{name}".endswith(f".{target}")} for target in targets
    }
    if unmatched := [target for target in targets if kinds[target] != {True}]:
        endings = {
            ".".join(name.split(".")[-2 if name[-1].isdigit() else -1 :]) for name, layer in is_layer.items() if layer
        }
        reason = f"{' and '.join(unmatched)} must name linear or convolution layers of this model, and nothing else."
        raise refusal(
            "LORA_TARGET_UNMATCHED", reason, f"Choose from: {', '.join(sorted(endings))}.", field="lora.targets"
        )
