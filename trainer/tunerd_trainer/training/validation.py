"""Validation: images from the stock pipeline, and the held-out loss. The denoiser is only ever read."""

import logging
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from tunerd_proto.internal.job_pb2 import Draw, Recipe
from tunerd_proto.v1.run_pb2 import Event, Validation, ValidationImage
from tunerd_proto.v1.spec_pb2 import ValidationSpec
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.buckets import size_for
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.encoding import encode_held_out
from tunerd_trainer.families.interface import Pipeline, Text
from tunerd_trainer.files import is_disk_full, write_folder
from tunerd_trainer.journal import spec_at
from tunerd_trainer.machine import release_memory
from tunerd_trainer.parallel.ranks import is_group_broken
from tunerd_trainer.problems import ProblemError, problem_from, refusal
from tunerd_trainer.training.checkpoints import WEIGHTS, verified_record
from tunerd_trainer.training.denoiser import load_denoiser
from tunerd_trainer.training.held_out import held_out_loss
from tunerd_trainer.training.methods import METHODS
from tunerd_trainer.training.placement import HOST
from tunerd_trainer.training.state import restore_weights
from tunerd_trainer.training.step import Learner
from tunerd_trainer.training.tensor_file import tensor_reader

log = logging.getLogger(__name__)


def validate(context: RunContext, denoiser: nn.Module, step: int, draw: Draw, settings: ValidationSpec) -> Validation:
    started = time.perf_counter()
    folder = context.folder.validation(step, draw.label)
    images = _draw_images(context, denoiser, folder, draw, settings) if draw.prompts else []
    loss = held_out_loss(context, denoiser)
    return Validation(step=step, images=images, loss=loss, seconds=time.perf_counter() - started)


def try_validation(
    context: RunContext, learner: Learner, recipe: Recipe, draw: Draw, tag: int = 0
) -> Validation | None:
    """Reports the result or the failure. The run goes on either way."""
    step, validation = learner.steps_done, None
    try:
        with learner.evaluating():
            validation = validate(context, learner.denoiser, step, draw, spec_at(recipe, step).validation)
        context.reporter.event(Event(step=step, validation=validation), tag)
    except Exception as error:
        if is_group_broken(error):
            raise
        log.exception("Validation failed at step %d", step)
        context.reporter.warn(problem_from(error, "VALIDATION_FAILED", f"Validation failed at step {step}"), tag)
    release_memory(context.placement.device)
    return validation


def validate_first(context: RunContext, learner: Learner) -> Validation | None:
    """The handshake's last stage: the one validation whose failure ends a run, which has yet to lose anything."""
    step = learner.steps_done
    settings = spec_at(context.recipe, step).validation
    if not settings.prompts and not context.recipe.HasField("held_out"):
        return None
    try:
        with learner.evaluating():
            validation = validate(context, learner.denoiser, step, Draw(prompts=settings.prompts), settings)
    except Exception as error:
        if is_disk_full(error) or is_group_broken(error) or getattr(error, "transient", False):
            raise
        log.exception("Validation failed before the first step")
        problem = problem_from(error, "VALIDATION_FAILED", "Validation does not work")
        problem.field, problem.fix = "validation", "Change its settings, or leave out its prompts."
        raise ProblemError([problem]) from error
    context.reporter.event(Event(step=step, validation=validation))
    release_memory(context.placement.device)
    return validation


def validate_saved(context: RunContext, draw: Draw) -> Validation:
    """Draws from the newest checkpoint, or from the base model if that is asked for or there is none."""
    encode_held_out(context)  # Once a run has ended, they may have been pruned.
    if context.spec.sharding == "always":  # One device must hold it now, so in the dtype that its passes used.
        context = replace(context, placement=replace(context.placement, trained=context.placement.compute))
    saved, denoiser = context.folder.saved_step(), load_denoiser(context).eval()
    if step := 0 if draw.base else saved:
        verified_record(context.folder.checkpoint(step), WEIGHTS)
        restore_weights(
            METHODS[context.spec.method].weights(denoiser), tensor_reader(context.folder.checkpoint(step) / WEIGHTS)
        )
    return validate(context, denoiser, step, draw, spec_at(context.recipe, saved).validation)


def _draw_images(
    context: RunContext, denoiser: nn.Module, folder: Path, draw: Draw, settings: ValidationSpec
) -> list[ValidationImage]:
    """Image n starts from the noise of `torch.Generator("cpu").manual_seed(seed + n)`, at every step."""
    model, placement = context.model, context.placement
    parts = {name: model.load(name, placement.image_decoder, placement.device) for name in ("vae", "scheduler")}
    pipeline = model.pipeline(**parts, **{model.layout.family.denoiser: denoiser})
    names = [f"{index:02d}-{_slug(prompt)}.png" for index, prompt in enumerate(draw.prompts)]
    with write_folder(folder) as partial:
        for index in context.reporter.track("validate", range(len(names))):
            image = _draw_image(context, pipeline, draw.prompts[index], context.spec.seed + index, settings)
            image.save(partial / names[index])
    return [
        ValidationImage(prompt=prompt, artifact=context.folder.artifact(folder / name))
        for prompt, name in zip(draw.prompts, names, strict=True)
    ]


@torch.no_grad()
def _draw_image(context: RunContext, pipeline: Pipeline, prompt: str, seed: int, spec: ValidationSpec) -> Image.Image:
    family, placement = context.model.family, context.placement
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
