"""One validation: images from the family's pipeline, and the held-out loss. Never changes the modules."""

import re
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tunerd_proto.internal import Generate, Recipe
from tunerd_proto.v1 import ObjectiveSpec, Validation, ValidationImage, ValidationSpec
from tunerd_trainer.core.buckets import Shape, Size, buckets_for, nearest_bucket, sizes_for
from tunerd_trainer.core.choices import METHOD_ROLES
from tunerd_trainer.core.clips import leading_dataset
from tunerd_trainer.core.files import write_folder
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.core.randomness import Purpose, generator
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.batches import encoded_images
from tunerd_trainer.data.cache import Prompt
from tunerd_trainer.data.encoder import Encoder
from tunerd_trainer.data.microbatches import Slot, microbatches_of
from tunerd_trainer.data.reading import read_crops
from tunerd_trainer.data.samples import Crop, View
from tunerd_trainer.engine.passes import weighted_loss
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.generation import Generator
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import held_out_views
from tunerd_trainer.run.validation.image_files import write_frames
from tunerd_trainer.run.validation.inputs import PromptImages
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
        images = self.write_images(modules, folder, request.prompts, settings, step) if request.prompts else []
        loss = self.held_out_loss(modules)
        seconds = time.perf_counter() - started
        return Validation(step=step, images=images, loss=loss, seconds=seconds, on_request=bool(request.label))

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
            images, slots = encoded_images(encoder, view), []
            text = encoder.caption(view.caption, view.references())
            for band, quantile in enumerate(QUANTILES):
                # Not the run's seed, for the same reason.
                noise = generator(0, Purpose.HELD_OUT, index, band).standard_normal(images.mean.shape, np.float32)
                slots.append(Slot(view, text, objective.add_noise(images.mean, noise, quantile), images))
            for microbatch in microbatches_of(slots, spec.microbatch_size, family.layout.family, placement):
                total += weighted_loss(modules, family.predict, microbatch, placement)
            count += len(slots)
        return total.item() / count if count else None

    def write_images(
        self, modules: Modules, folder: Path, prompts: Sequence[str], settings: ValidationSpec, step: int
    ) -> list[ValidationImage]:
        """An image's seed depends only on its position in the list, so it has the same noise at every step."""
        model, spec = self.model, self.recipe.spec
        sampler = Generator.load(model, modules, self.placement, spec.objective, settings.timestep_spacing)
        fps = leading_dataset(spec_at(self.recipe, max(0, step - 1)).datasets).fps
        copies, first_seed = settings.images_per_prompt or 1, settings.seed if settings.HasField("seed") else spec.seed
        names = {prompt: name for name, prompt in sorted(settings.prompt_library.items(), reverse=True)}
        inputs = PromptImages(self.recipe, self.folder, model.layout, self.storage)
        references = inputs.references(prompts)
        sizes = [self._sizes(settings.resolution, each) for each in references]
        images, wanted = {}, [(index, *each) for index, own in enumerate(sizes) for each in product(own, range(copies))]
        with write_folder(folder) as draft:
            for index, size, copy in self.reporter.track("validate", wanted):
                prompt, seed = prompts[index], first_seed + index * copies + copy
                stem = f"{index:02d}-{_slug(names.get(prompt, prompt))}"
                shown = _write_references(references[index], draft, stem)
                options: dict[str, Any] = {"image": list(shown.values())} if shown else {}
                if spec.method in METHOD_ROLES:
                    options["image"] = next(read_crops(self.storage, [inputs.control(index, size)]))
                shape = Shape(*size, settings.frames or 1)
                frames = self._generate(sampler, Prompt(prompt, references[index]), shape, seed, settings, **options)
                suffix = (f"-{size}" if len(sizes[index]) > 1 else "") + (f"-{copy + 1}" if copies > 1 else "")
                name = write_frames(frames, draft, f"{stem}{suffix}", fps)
                images[name] = (ValidationImage(prompt=prompt, seed=seed, size=str(size)), list(shown))
        for name, (image, shown_names) in images.items():
            image.artifact.CopyFrom(self.folder.artifact(folder / name))
            image.references.extend(self.folder.artifact(folder / each) for each in shown_names)
        return [image for image, _ in images.values()]

    def _sizes(self, resolutions: str, references: Sequence[Crop]) -> list[Size]:
        """An edit has the shape of its first reference, unless the resolution is WIDTHxHEIGHT."""
        canvas = self.model.layout.canvas
        if not references:
            return sizes_for(resolutions, canvas)
        choices = (buckets_for(resolution, canvas) for resolution in resolutions.split(","))
        return list(dict.fromkeys(nearest_bucket(references[0].bucket, buckets) for buckets in choices))

    def _generate(
        self, sampler: Generator, prompt: Prompt, shape: Shape, seed: int, settings: ValidationSpec, **options: Any
    ) -> list[Image.Image]:
        text, negative = (
            self.encoder.prompt(each, prompt.references) for each in (prompt.text, settings.negative_prompt)
        )
        options["num_inference_steps"] = settings.inference_steps
        if settings.HasField("guidance"):
            options["guidance_scale"] = settings.guidance
        if settings.guidance_rescale and rescales_guidance(self.recipe.spec, self.model.layout.family):
            options["guidance_rescale"] = settings.guidance_rescale
        return sampler.frames(prompt.text, text, negative, shape, seed, **options)


def _write_references(references: Sequence[Crop], folder: Path, stem: str) -> dict[str, Image.Image]:
    """Returns the images, as the model gets them, by the names of their files."""
    paths = {f"{stem}.reference-{number}.png": crop.asset.location.path for number, crop in enumerate(references, 1)}
    return {name: Image.open(shutil.copyfile(path, folder / name)).convert("RGB") for name, path in paths.items()}


def _slug(prompt: str) -> str:
    return re.sub(r"[\W_]+", "-", prompt.lower())[:48].strip("-") or "image"
