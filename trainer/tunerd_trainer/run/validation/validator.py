"""One validation: images from the family's pipeline, and the held-out loss. Never changes the modules."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from torch import Tensor

from tunerd_proto.internal import Generate, Recipe
from tunerd_proto.v1 import ObjectiveSpec, Validation, ValidationImage, ValidationSpec
from tunerd_trainer.core.buckets import Size, sizes_for
from tunerd_trainer.core.choices import METHOD_ROLES
from tunerd_trainer.core.files import write_folder
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.batches import encoded_images
from tunerd_trainer.data.encoder import Encoder
from tunerd_trainer.data.microbatches import Slot, microbatches_of
from tunerd_trainer.data.reading import read_crops
from tunerd_trainer.data.samples import View, plain_view
from tunerd_trainer.engine.passes import weighted_loss
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.family import ROLE_ARGUMENTS, Pipeline
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import held_out_views, manifest_of
from tunerd_trainer.spec.compatibility import rescales_guidance
from tunerd_trainer.storage.paths import Storage

# The middles of four equally likely bands of the objective's timesteps.
QUANTILES = (0.125, 0.375, 0.625, 0.875)


@dataclass(frozen=True)
class Validator:
    recipe: Recipe
    folder: RunFolder
    model: BaseModel
    placement: Placement
    encoder: Encoder
    storage: Storage
    reporter: Reporter

    def validate(self, modules: Modules, step: int, request: Generate, settings: ValidationSpec) -> Validation:
        started, folder = time.perf_counter(), self.folder.validation(step, request.label)
        images = self._write_images(modules, folder, request.prompts, settings) if request.prompts else []
        loss = self.held_out_loss(modules)
        return Validation(step=step, images=images, loss=loss, seconds=time.perf_counter() - started)

    def held_out_loss(self, modules: Modules) -> float | None:
        views = held_out_views(self.recipe, self.folder)
        return self.loss_on(modules, self.reporter.track("evaluate held-out images", views))

    @torch.no_grad()
    def loss_on(self, modules: Modules, views: Iterable[View]) -> float | None:
        """Uses fixed noise and timesteps, so that losses are comparable across steps. None if there are no views."""
        family, encoder, spec, placement = self.model.family, self.encoder, self.recipe.spec, self.placement
        # Without the spec's loss weights and timestep biases, so that runs can be compared.
        plain = ObjectiveSpec(prediction=spec.objective.prediction, zero_terminal_snr=spec.objective.zero_terminal_snr)
        objective, total, count = family.objective(plain), torch.zeros((), device=placement.device), 0
        for index, view in enumerate(views):
            (clean, _, paired), text, slots = encoded_images(encoder, view), encoder.caption(view.caption), []
            for band, quantile in enumerate(QUANTILES):
                # Not the run's seed, for the same reason.
                noise = generator(0, Purpose.HELD_OUT, index, band).standard_normal(clean.shape, np.float32)
                slots.append(Slot(view, text, objective.add_noise(clean, noise, quantile), paired))
            for microbatch in microbatches_of(slots, spec.microbatch_size, placement):
                total += weighted_loss(modules, family.denoise, microbatch, placement)
            count += len(slots)
        return total.item() / count if count else None

    @torch.no_grad()
    def _write_images(
        self, modules: Modules, folder: Path, prompts: Sequence[str], settings: ValidationSpec
    ) -> list[ValidationImage]:
        """An image's seed depends only on its position in the list, so it has the same noise at every step."""
        model, spec = self.model, self.recipe.spec
        vae = model.load("vae", self.placement.image_decoder, self.placement.device)
        scheduler = model.scheduler(spec.objective, settings.timestep_spacing)
        pipeline = model.family.pipeline(vae=vae, scheduler=scheduler, **dict(modules.items()))
        sizes, copies = sizes_for(settings.resolution, model.layout.canvas), settings.images_per_prompt or 1
        first_seed = settings.seed if settings.HasField("seed") else spec.seed
        names = {prompt: name for name, prompt in sorted(settings.prompt_library.items(), reverse=True)}
        images, wanted = {}, list(product(range(len(prompts)), sizes, range(copies)))
        with write_folder(folder) as draft:
            for index, size, copy in self.reporter.track("validate", wanted):
                prompt, seed = prompts[index], first_seed + index * copies + copy
                latents = self._generate(pipeline, prompt, size, seed, settings, **self._paired_images(index, size))
                pixels = model.family.decode_image(vae, latents).float().cpu()
                if not pixels.isfinite().all():
                    raise refusal("IMAGE_NOT_FINITE", f"The image for {prompt!r} has values that are not finite.")
                suffix = (f"-{size}" if len(sizes) > 1 else "") + (f"-{copy + 1}" if copies > 1 else "")
                name = f"{index:02d}-{_slug(names.get(prompt, prompt))}{suffix}.png"
                VaeImageProcessor().postprocess(pixels)[0].save(draft / name)
                images[folder / name] = partial(ValidationImage, prompt=prompt, seed=seed)
        return [image(artifact=self.folder.artifact(path)) for path, image in images.items()]

    def _generate(
        self, pipeline: Pipeline, prompt: str, size: Size, seed: int, settings: ValidationSpec, **options: Any
    ) -> Tensor:
        text, negative = (
            {name: tensor.to(self.placement.device) for name, tensor in self.encoder.prompt(each).items()}
            for each in (prompt, settings.negative_prompt)
        )
        options |= {"width": size.width, "height": size.height, "num_inference_steps": settings.inference_steps}
        if settings.HasField("guidance"):
            options["guidance_scale"] = settings.guidance
        if settings.guidance_rescale and rescales_guidance(self.recipe.spec, self.model.layout.family):
            options["guidance_rescale"] = settings.guidance_rescale
        with self.placement.autocast():
            noise = torch.Generator(HOST).manual_seed(seed)
            return self.model.family.sample(pipeline, text, negative, generator=noise, **options)

    def _paired_images(self, index: int, size: Size) -> dict[str, Image.Image]:
        """Prompt n gets the paired images of held-out sample n or, if none is held out, of training sample n."""
        recipe = self.recipe
        if recipe.spec.method not in METHOD_ROLES:
            return {}
        if not (revisions := [change.revision for change in recipe.journal.changes if change.HasField("revision")]):
            raise refusal("NO_DATA", "Validation needs the run's images, which are not scanned yet.", "Resume the run.")
        manifest = manifest_of(self.folder, recipe.held_out if recipe.HasField("held_out") else revisions[0])
        samples = list(islice(manifest, index + 1))
        _, *crops = plain_view(samples[index % len(samples)]._replace(bucket=size)).crops()
        return {ROLE_ARGUMENTS[crop.asset.role]: next(read_crops(self.storage, [crop])) for crop in crops}


def _slug(prompt: str) -> str:
    return re.sub(r"[\W_]+", "-", prompt.lower())[:48].strip("-") or "image"
