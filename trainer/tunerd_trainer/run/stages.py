"""A run's stages, in order. The library calls them in one process, and the daemon calls each in a job of its own.

`job` has the run's recipe, folders and device. Each stage passes the layers below only the parts that they need.
"""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tunerd_proto.internal import (
    Encode,
    Generate,
    Job,
    PinnedModel,
    PlannedWindow,
    PlanWindow,
    Publish,
    RankCommand,
    Scanned,
)
from tunerd_proto.v1 import DataChanges, DatasetRevision, Export, ExportSpec, Outcome, Validation
from tunerd_trainer.core.journal import MAX_STEPS, data_at, spec_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache import Cache
from tunerd_trainer.data.cache_filler import CacheFiller
from tunerd_trainer.data.cache_use import note_cached
from tunerd_trainer.data.encoder import encoder_for
from tunerd_trainer.data.scanner import Scanner
from tunerd_trainer.data.shares import Share
from tunerd_trainer.engine.ranks import SINGLE_PROCESS, Ranks
from tunerd_trainer.engine.setup import load_modules
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.models.pinning import layout_of, pin_model
from tunerd_trainer.models.scorer_files import fetch_scorer
from tunerd_trainer.models.vae_check import require_matching_vae
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.run.checkpoints.format import verified_result
from tunerd_trainer.run.checkpoints.kept_weights import keep_weights, saved_weights
from tunerd_trainer.run.checkpoints.snapshot import restore_weights
from tunerd_trainer.run.class_images import generate_class_images
from tunerd_trainer.run.control import ControlChannel
from tunerd_trainer.run.exports.publishing import publish_export
from tunerd_trainer.run.exports.writing import write_export
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import held_out_views, remaining_views, views_in
from tunerd_trainer.run.scanning import compare_revision, write_revision
from tunerd_trainer.run.training import load_step_runner, train_to_the_end
from tunerd_trainer.run.validation.inputs import PromptImages
from tunerd_trainer.run.validation.scoring import Scoring
from tunerd_trainer.run.validation.validator import Validator
from tunerd_trainer.run.window_planning import choose_window, copies_for
from tunerd_trainer.storage.allowed import AllowedPaths
from tunerd_trainer.storage.paths import Storage


def pin(job: Job, reporter: Reporter) -> PinnedModel:
    """Downloads the base model and hashes its files or, if that was done before, checks that they are unchanged."""
    recipe, allowed = job.recipe, AllowedPaths(job.allowed_paths)
    earlier = recipe.model if recipe.model.files else None
    model = pin_model(recipe.spec, Path(job.cache_folder), reporter, earlier, allowed)
    if not earlier:
        require_matching_vae(recipe.spec, allowed, may_download=True)
    if not earlier and recipe.spec.validation.scores:
        with suppress(ProblemError, OSError):  # Each validation tries again, and warns.
            fetch_scorer(recipe.spec.validation.scorer, allowed, reporter)
    return model


def scan(job: Job, revision: DatasetRevision, reporter: Reporter) -> Scanned:
    """Freezes the datasets of `revision` into a manifest."""
    return write_revision(_scanner(job, reporter), revision, job.recipe, _folder(job))


def compare(job: Job, revision: DatasetRevision, reporter: Reporter) -> DataChanges:
    """Reports how the datasets of `revision` now differ from the run's latest manifest."""
    return compare_revision(_scanner(job, reporter), revision, job.recipe, _folder(job))


def plan_window(job: Job, request: PlanWindow, reporter: Reporter) -> PlannedWindow:
    """Fetches and scans the shards of as many steps as fit in a window."""
    return choose_window(job, request, _scanner(job, reporter))


def encode(job: Job, request: Encode, reporter: Reporter) -> None:
    """Fills the cache with a window, or else with the prompts and all that needs no window; or with a share."""
    recipe, start = job.recipe, request.from_step
    filler = replace(_cache_filler(job, reporter), share=Share(request.share, request.shares or 1))
    if request.HasField("until_step"):
        copies = copies_for(job, data_at(recipe.journal, start).revision)
        filler = replace(filler, storage=copies, drop_first=request.drop_first)
        views = views_in(recipe, _folder(job), start, request.until_step)
    else:
        views = remaining_views(recipe, _folder(job), start, reporter) if request.HasField("from_step") else iter(())
    if request.share or request.HasField("until_step"):
        filler.fill(views, verify=request.verify, reserved_bytes=job.reserved_bytes)
        return
    # Only share 0 writes to the run's folder, and so only it has the prompts' references.
    images = PromptImages(job.recipe, _folder(job), filler.model.layout, _storage(job))
    images.copy_references()
    prompts = list(images.to_encode(request.prompts, request.negative_prompt))
    if entries := filler.fill(views, prompts, verify=request.verify, reserved_bytes=job.reserved_bytes):
        note_cached(spec_at(job.recipe, MAX_STEPS), filler.cache.folder, entries)


def train(job: Job, control: ControlChannel, reporter: Reporter, ranks: Ranks = SINGLE_PROCESS) -> Outcome | None:
    """Trains from the newest checkpoint to the run's end. Ranks above 0 call `training.follow` instead.

    Returns None if the run has only saved at the end of a window, to hand its devices over for encoding the next.
    """
    ranks.broadcast_command(RankCommand(load=job))
    reporter.progress("load denoiser", 0, 1)
    validator = validator_of(job, reporter)
    with closing(load_step_runner(job, validator.model, validator.encoder, reporter, ranks)) as steps:
        return train_to_the_end(steps, _scoring(job, validator), control, validate_if_due=job.train.validate_if_due)


def validate(job: Job, request: Generate, reporter: Reporter) -> Validation:
    """Validates a kept step, by default the newest checkpoint; or the base model, if asked for or if there is none."""
    spec, folder, validator = job.recipe.spec, _folder(job), validator_of(job, reporter)
    _cache_filler(job, reporter).fill(held_out_views(job.recipe, folder))  # They may be pruned once a run ends.
    if spec.sharding == "always":  # The whole model must now fit on one device, so load it in the compute dtype.
        validator = replace(validator, placement=replace(validator.placement, trained=validator.placement.compute))
    saved, modules = folder.saved_step(), load_modules(validator.model, spec, validator.placement).eval()
    step = 0 if request.base else request.step if request.HasField("step") else saved
    scoring = _scoring(job, validator)
    if step:
        if scoring.lacks_base_images:
            scoring.prepare(modules)
        restore_weights(method_of(spec).weights(modules), verified_result(folder.kept(step), ema=bool(spec.ema.decay)))
    validation, _ = scoring.validate(modules, step, request, spec_at(job.recipe, saved).validation, job.recipe)
    if step and not folder.weights(step).exists():  # The checkpoint is removed once the run trains on.
        whole = max(each.size_bytes for each in folder.checkpoints())
        keep_weights(folder, step, job.recipe, saved_weights(folder.checkpoint(step)), whole, reporter)
    return validation


def export(job: Job, step: int, options: ExportSpec, reporter: Reporter) -> Export:
    """Turns the kept `step` into files that other programs load. `options` has its defaults filled in."""
    reporter.progress("export", 0, 1)
    folder = _folder(job)
    written = write_export(job.recipe, folder, step, options, Path(job.cache_folder), reporter)
    artifacts = [folder.artifact(path) for path in sorted(written.rglob("*")) if path.is_file()]
    reporter.progress("export", 1, 1)
    return Export(step=step, folder=written.relative_to(folder.root).as_posix(), artifacts=artifacts)


def publish(job: Job, request: Publish, reporter: Reporter) -> None:
    """Writes an export to its destination, on S3 or the Hub."""
    AllowedPaths(job.allowed_paths).require(request.options.path)
    publish_export(job.recipe, Path(job.run_folder), request, reporter)


def validator_of(job: Job, reporter: Reporter) -> Validator:
    recipe, cache, placement = job.recipe, Path(job.cache_folder), Placement.of(job.recipe.spec, job.device)
    encoder = encoder_for(Cache.of(cache, recipe), model := BaseModel(recipe), placement)
    return Validator(recipe, _folder(job), model, placement, encoder, _storage(job), reporter)


def _folder(job: Job) -> RunFolder:
    return RunFolder(Path(job.run_folder))


def _storage(job: Job) -> Storage:
    return Storage(Path(job.cache_folder), AllowedPaths(job.allowed_paths))


def _scoring(job: Job, validator: Validator) -> Scoring:
    return Scoring(validator, AllowedPaths(job.allowed_paths), Path(job.cache_folder))


def _scanner(job: Job, reporter: Reporter) -> Scanner:
    return Scanner(layout_of(job.recipe.model), Path(job.cache_folder), reporter, AllowedPaths(job.allowed_paths))


def _cache_filler(job: Job, reporter: Reporter) -> CacheFiller:
    cache, placement = Cache.of(Path(job.cache_folder), job.recipe), Placement.of(job.recipe.spec, job.device)
    generate = partial(generate_class_images, job.recipe, job.device)
    return CacheFiller(cache, BaseModel(job.recipe), placement, reporter, Storage(cache.folder), generate)
