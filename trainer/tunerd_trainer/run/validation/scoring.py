"""Scores a validation's images for likeness, drift and copying. A failure is a warning, and leaves them unscored."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tunerd_proto.internal import Generate, Recipe
from tunerd_proto.v1 import DatasetRevision, Validation, ValidationImage, ValidationSpec
from tunerd_trainer.core.files import key_of, link_or_copy, write_folder
from tunerd_trainer.core.journal import prompts_in, timeline
from tunerd_trainer.data.samples import Sample
from tunerd_trainer.engine.ranks import is_group_broken
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.scorer import Scorer
from tunerd_trainer.problems import problem_from, refusal
from tunerd_trainer.run.validation.embeddings import Embedded, RealImages, read_targets
from tunerd_trainer.run.validation.image_files import scored_frames
from tunerd_trainer.run.validation.validator import Validator
from tunerd_trainer.storage.allowed import AllowedPaths

log = logging.getLogger(__name__)

NEAREST_SIDE = 512


@dataclass(frozen=True)
class Scoring:
    validator: Validator
    allowed: AllowedPaths
    cache: Path

    @property
    def lacks_base_images(self) -> bool:
        return self.validator.recipe.spec.validation.scores and not self._base_folder.exists()

    def prepare(self, base: Modules) -> None:
        """Generates the images that drift is measured from. `base` has the starting weights."""
        with self._reporting("The base model's images for drift were not generated"):
            self._write_drift_images(base, self._base_folder)

    def validate(
        self, modules: Modules, step: int, request: Generate, settings: ValidationSpec, recipe: Recipe
    ) -> tuple[Validation, dict[str, str]]:
        """A validation, scored if the run is, and the basis of each image score. `recipe` has the current journal."""
        validation, basis = self.validator.validate(modules, step, request, settings), dict[str, str]()
        if not settings.scores or not validation.images:
            return validation, basis
        started, folder, drifted = time.perf_counter(), self.validator.folder.validation(step, request.label), []
        if list(request.prompts) == prompts_in(settings):
            with self._reporting(f"The images for drift were not generated at step {step}"):
                # A model that takes no text has no unrelated prompts, so the validation's own images serve.
                if settings.drift_prompts or settings != recipe.spec.validation:
                    validation.drift_images.extend(self._write_drift_images(modules, folder / "drift"))
                drifted = self._paths(validation.drift_images or validation.images)
                if not step and self.lacks_base_images:
                    _link_into(self._base_folder, drifted)
        nearest: list[Sample] = []
        with self._reporting(f"The images of step {step} were not scored"):
            scorer = Scorer.load(settings.scorer, self.allowed, self.cache, self.validator.reporter)
            basis, nearest = self._compare_with_real_images(validation, scorer, recipe)
            if drifted:
                validation.drift = self._drift(scorer, drifted)
                basis["drift"] = key_of(scorer.digest, *settings.drift_prompts)
        if nearest:
            with self._reporting(f"The nearest training images are not shown at step {step}"):
                self._copy_nearest(validation.images, nearest, folder / "nearest")
        validation.seconds += time.perf_counter() - started
        return validation, basis

    @property
    def _base_folder(self) -> Path:
        return self.validator.folder.references("drift")

    def _write_drift_images(self, modules: Modules, folder: Path) -> list[ValidationImage]:
        """With the settings that the run began with, since the base model's images cannot be generated again."""
        settings = deepcopy(self.validator.recipe.spec.validation)
        if settings.drift_prompts:
            settings.images_per_prompt, settings.resolution = 1, settings.resolution.partition(",")[0]
        prompts = settings.drift_prompts or prompts_in(settings)
        return self.validator.write_images(modules, folder, prompts, settings, step=0)

    def _drift(self, scorer: Scorer, paths: Sequence[Path]) -> float:
        if self.lacks_base_images:
            raise refusal("SCORING_FAILED", "The base model's images are missing.", "Pause and resume the run.")
        now, before = self._embed(scorer, paths), self._embed(scorer, [self._base_folder / each.name for each in paths])
        return (now - before).square().sum(1).mean().item() / 2  # 1 - cosine, but exactly 0 for equal images.

    def _compare_with_real_images(
        self, validation: Validation, scorer: Scorer, recipe: Recipe
    ) -> tuple[dict[str, str], list[Sample]]:
        """Fills in likeness and copying. Returns their bases, and the nearest training sample of each image."""
        validator, limit = self.validator, recipe.spec.validation.max_scored_images
        real = RealImages(scorer, validator.folder, validator.storage, limit, validator.reporter)
        revisions = _trained_revisions(recipe, validation.step)
        trained = [real.embedded(each) for each in revisions]
        # The reference stays the same through swaps, so that the run's steps can be ranked.
        subject = real.embedded(recipe.held_out) if recipe.HasField("held_out") else _subject(trained[0], revisions[0])
        generated = self._embed(scorer, self._paths(validation.images))
        similarities, rows = (generated @ torch.cat([each.embeddings for each in trained]).T).max(1)
        samples = [sample for each in trained for sample in each.samples]
        for image, row, similarity in zip(validation.images, rows.tolist(), similarities.tolist(), strict=True):
            image.nearest.name, image.nearest.similarity = str(samples[row].target.location), similarity
        validation.likeness = (generated @ subject.embeddings.T).mean().item()
        validation.copying = similarities.max().item()
        prompts = sorted({image.prompt for image in validation.images})
        basis = {
            "likeness": key_of(scorer.digest, subject.digest, *prompts),
            "copying": key_of(scorer.digest, *(each.digest for each in trained), *prompts),
        }
        return basis, [samples[row] for row in rows]

    def _copy_nearest(self, images: Sequence[ValidationImage], nearest: Sequence[Sample], folder: Path) -> None:
        paths = [folder / f"{path.stem}.png" for path in self._paths(images)]
        with write_folder(folder) as draft:
            for path, frames in zip(paths, read_targets(self.validator.storage, nearest), strict=True):
                if frames:
                    frames[0].thumbnail((NEAREST_SIDE, NEAREST_SIDE))
                    frames[0].save(draft / path.name, icc_profile=None)
        for image, path in zip(images, paths, strict=True):
            if path.exists():
                image.nearest.artifact.CopyFrom(self.validator.folder.artifact(path))

    def _paths(self, images: Sequence[ValidationImage]) -> list[Path]:
        return [self.validator.folder.root / image.artifact.name for image in images]

    def _embed(self, scorer: Scorer, paths: Sequence[Path]) -> Tensor:
        rows = []
        for path in paths:
            self.validator.reporter.idle()
            rows.append(scorer.embed_clips([scored_frames(path)]))
        return torch.cat(rows)

    @contextmanager
    def _reporting(self, what_failed: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_group_broken(error):
                raise
            log.exception(what_failed)
            self.validator.reporter.warn(problem_from(error, "SCORING_FAILED", what_failed))


def _trained_revisions(recipe: Recipe, step: int) -> list[DatasetRevision]:
    """The first revision, and each later scan that was trained on before `step`."""
    first, *later = (change for change in timeline(recipe.journal) if change.HasField("revision"))
    revisions = (change.revision for change in (first, *(each for each in later if each.step < step)))
    return list({revision.scan: revision for revision in revisions}.values())


def _subject(trained: Embedded, revision: DatasetRevision) -> Embedded:
    """Leaves out DreamBooth's class images."""
    is_class = [bool(revision.datasets[sample.dataset].prior_preservation) for sample in trained.samples]
    if all(is_class):
        return trained
    rows = [row for row, skipped in enumerate(is_class) if not skipped]
    return Embedded([trained.samples[row] for row in rows], trained.embeddings[rows])


def _link_into(folder: Path, files: Sequence[Path]) -> None:
    with write_folder(folder) as draft:
        for file in files:
            link_or_copy(file, draft / file.name)
