"""Draws images with the stock pipeline around the denoiser, which is only ever read."""

import re
import time
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from tunerd_proto.internal.job_pb2 import Draw
from tunerd_proto.v1.run_pb2 import Validation, ValidationImage
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.buckets import size_for
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.families.interface import Pipeline, Text
from tunerd_trainer.files import write_folder
from tunerd_trainer.problems import refusal
from tunerd_trainer.training.checkpoints import WEIGHTS, verified_record
from tunerd_trainer.training.denoiser import load_denoiser
from tunerd_trainer.training.methods import METHODS
from tunerd_trainer.training.placement import HOST
from tunerd_trainer.training.state import restore_weights


def validate(context: RunContext, denoiser: nn.Module, step: int, draw: Draw) -> Validation:
    """Image n starts from the noise of `torch.Generator("cpu").manual_seed(seed + n)`, at every step."""
    started, model, placement = time.perf_counter(), context.model, context.placement
    parts = {name: model.load(name, placement.image_decoder, placement.device) for name in ("vae", "scheduler")}
    pipeline = model.pipeline(**parts, **{model.layout.family.denoiser: denoiser})
    folder = context.folder.validation(step, draw.label)
    names = [f"{index:02d}-{_slug(prompt)}.png" for index, prompt in enumerate(draw.prompts)]
    was_training = denoiser.training
    try:
        denoiser.eval()
        with write_folder(folder) as partial:
            for index in context.reporter.track("validate", range(len(names))):
                _draw_image(context, pipeline, draw.prompts[index], context.spec.seed + index).save(
                    partial / names[index]
                )
    finally:
        denoiser.train(was_training)
    images = [
        ValidationImage(prompt=prompt, artifact=context.folder.artifact(folder / name))
        for prompt, name in zip(draw.prompts, names, strict=True)
    ]
    return Validation(step=step, images=images, seconds=time.perf_counter() - started)


def validate_saved(context: RunContext, draw: Draw) -> Validation:
    """Draws from the newest checkpoint, or from the base model if there is none."""
    method, step = METHODS[context.spec.method], context.folder.saved_step()
    denoiser = load_denoiser(context)
    if step:
        verified_record(context.folder.checkpoint(step), WEIGHTS)
        restore_weights(method.weights(denoiser), load_file(context.folder.checkpoint(step) / WEIGHTS))
    return validate(context, denoiser, step, draw)


@torch.no_grad()
def _draw_image(context: RunContext, pipeline: Pipeline, prompt: str, seed: int) -> Image.Image:
    spec, family, placement = context.spec.validation, context.model.family, context.placement
    size = size_for(spec.resolution, context.model.layout.canvas)
    options: dict[str, Any] = {"guidance_scale": spec.guidance} if spec.HasField("guidance") else {}

    def text(caption: str) -> Text:
        return {name: tensor.to(placement.device) for name, tensor in read_entry(context.cache.prompt(caption)).items()}

    with placement.autocast():
        latents = family.sample(
            pipeline,
            text(prompt),
            text(""),
            width=size.width,
            height=size.height,
            num_inference_steps=spec.inference_steps,
            generator=torch.Generator(HOST).manual_seed(seed),
            **options,
        )
    pixels = family.decode_image(pipeline.vae, latents).float().cpu()
    if not pixels.isfinite().all():
        raise refusal("IMAGE_NOT_FINITE", f"The image for {prompt!r} has values that are not finite.")
    image: Image.Image = pipeline.image_processor.postprocess(pixels)[0]
    return image


def _slug(prompt: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", prompt.lower())[:48].strip("-") or "image"
