"""Draws validation images with the family's pipeline."""

import re
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from tunerd_proto.v1.run_pb2 import ValidationImage
from tunerd_proto.v1.spec_pb2 import ValidationSpec
from tunerd_trainer.data.buckets import Size, sizes_for
from tunerd_trainer.data.cache import read_entry
from tunerd_trainer.data.manifest import manifest_of
from tunerd_trainer.data.reading import conditioning_of
from tunerd_trainer.data.samples import plain_view
from tunerd_trainer.families.interface import Pipeline, Text
from tunerd_trainer.files import write_folder
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.storage.paths import Storage
from tunerd_trainer.training.placement import HOST
from tunerd_trainer.validation.prompts import rescales_guidance


@torch.no_grad()
def draw_images(
    context: RunContext, denoiser: Any, folder: Path, prompts: Sequence[str], spec: ValidationSpec
) -> list[ValidationImage]:
    """An image's seed depends only on its place among the others, so it starts from the same noise at every step."""
    model, placement = context.model, context.placement
    vae = model.load("vae", placement.image_decoder, placement.device)
    parts = {"vae": vae, "scheduler": model.scheduler(context.spec.objective, spec.timestep_spacing)}
    parts |= {"controlnet": denoiser.controlnet} if context.spec.method == "controlnet" else {}
    pipeline = model.family.pipeline(**parts, **{model.layout.family.denoiser: denoiser})
    sizes, copies = sizes_for(spec.resolution, model.layout.canvas), spec.images_per_prompt or 1
    first_seed = spec.seed if spec.HasField("seed") else context.spec.seed
    names = {prompt: name for name, prompt in sorted(spec.prompt_library.items(), reverse=True)}
    drawn = []
    with write_folder(folder) as partial:
        for index, size, copy in context.reporter.track(
            "validate", list(product(range(len(prompts)), sizes, range(copies)))
        ):
            prompt, seed = prompts[index], first_seed + index * copies + copy
            options = {"image": _conditioning(context, index, size)} if "controlnet" in parts else {}
            latents = _sample(context, pipeline, prompt, size, seed, spec, **options)
            pixels = model.family.decode_image(vae, latents).float().cpu()
            if not pixels.isfinite().all():
                raise refusal("IMAGE_NOT_FINITE", f"The image for {prompt!r} has values that are not finite.")
            marks = f"-{size}" * (len(sizes) > 1) + f"-{copy + 1}" * (copies > 1)
            name = f"{index:02d}-{_slug(names.get(prompt, prompt))}{marks}.png"
            VaeImageProcessor().postprocess(pixels)[0].save(partial / name)
            drawn.append((prompt, seed, name))
    return [
        ValidationImage(prompt=prompt, seed=seed, artifact=context.folder.artifact(folder / name))
        for prompt, seed, name in drawn
    ]


def _sample(
    context: RunContext, pipeline: Pipeline, prompt: str, size: Size, seed: int, spec: ValidationSpec, **options: Any
) -> torch.Tensor:
    def text(caption: str) -> Text:
        entry = read_entry(context.cache.prompt(caption))
        return {name: tensor.to(context.placement.device) for name, tensor in entry.items()}

    if spec.HasField("guidance"):
        options["guidance_scale"] = spec.guidance
    if spec.guidance_rescale and rescales_guidance(context.spec, context.model.layout.family):
        options["guidance_rescale"] = spec.guidance_rescale
    with context.placement.autocast():
        return context.model.family.sample(
            pipeline,
            text(prompt),
            text(spec.negative_prompt),
            width=size.width,
            height=size.height,
            num_inference_steps=spec.inference_steps,
            generator=torch.Generator(HOST).manual_seed(seed),
            **options,
        )


def _conditioning(context: RunContext, index: int, size: Size) -> Image.Image:
    """Prompt n gets that of the nth held-out image or, with none held out, of the nth of the run's first images."""
    revisions = [change.revision for change in context.recipe.journal.changes if change.HasField("revision")]
    if not revisions:
        raise refusal("NO_DATA", "The run has yet to scan its conditioning images.", "Resume it first.")
    manifest = manifest_of(
        context.folder, context.recipe.held_out if context.recipe.HasField("held_out") else revisions[0]
    )
    samples = list(islice(manifest, index + 1))
    view = plain_view(samples[index % len(samples)]._replace(bucket=size))
    return next(conditioning_of(Storage(context.cache.folder), [view]))


def _slug(prompt: str) -> str:
    return re.sub(r"[\W_]+", "-", prompt.lower())[:48].strip("-") or "image"
