"""Trains a ControlNet beside a frozen UNet."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from tunerd_proto.v1 import ExportSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods.method import CardText, Method, TrainedWeights
from tunerd_trainer.models.modules import Modules

# The widths of the convolutions that take a conditioning image down to the latents' size, as in the paper.
CONDITIONING_WIDTHS = (16, 32, 96, 256)


class ControlNet(Method):
    def attach(self, modules: Modules, placement: Placement, model: BaseModel | None) -> None:
        assert model
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.spec.seed)
            controlnet = _from_unet(modules.denoiser, model)
        modules["controlnet"] = nn.Module.to(controlnet, modules.denoiser.device, placement.trained)

    def export(self, weights: TrainedWeights, model: BaseModel, folder: Path, reporter: Reporter) -> None:
        with torch.device("meta"):
            controlnet = _from_unet(model.skeleton(model.layout.family.denoiser), model)
        controlnet.save_config(folder)
        weights.write_model(controlnet, lambda name: weights.read(f"controlnet.{name}"), folder)

    def card_text(self, layout: Layout, options: ExportSpec, files: Collection[str]) -> CardText:
        return CardText(
            "A ControlNet for",
            pipeline=layout.family.controlnet_pipeline,
            parts={"controlnet": "diffusers.ControlNetModel.from_pretrained(folder, dtype=dtype)"},
            arguments={"image": 'diffusers.utils.load_image("conditioning.png")'},
        )


def _from_unet(unet: Any, model: BaseModel) -> Any:
    widths = CONDITIONING_WIDTHS[: int(math.log2(model.layout.latents.factor)) + 1]
    return diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=widths)
