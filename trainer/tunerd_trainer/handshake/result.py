"""Combines the results of the handshake's stages into the check result."""

import math
from collections.abc import Iterator
from pathlib import Path

from tunerd_proto.internal import DatasetListing, DryRun, StepTimes
from tunerd_proto.units import format_memory
from tunerd_proto.v1 import CheckSpecResponse, DatasetRevision, Problem, RunSpec
from tunerd_trainer.core.choices import COMFORTABLE_SHARE, QUANTIZATIONS
from tunerd_trainer.core.journal import length_problems
from tunerd_trainer.data.mixing import MAX_COUNT, epoch_counts, epoch_problems
from tunerd_trainer.data.split import split_problems
from tunerd_trainer.handshake.check import Checked
from tunerd_trainer.handshake.disk import check_disk, estimate_disk
from tunerd_trainer.handshake.memory_sizes import peak_of
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.spec.rules import allows

# Per process. Compiling takes a few minutes, and published gains are a quarter of the step time or more.
MIN_SAMPLES_TO_COMPILE = 2000
# `int8-w8a8` is suggested if it would save both this share of the run and these seconds.
MIN_SAVED_SHARE, MIN_SAVED_SECONDS = 0.15, 600
INT8_ERROR = "On flan-t5-base's pretrained layers, it moved a product by 0.9%, and by 1.4% at most."


def check_result(
    checked: Checked, plan: DryRun, cache: Path | None, *, is_fork: bool = False, cache_limit: float = math.inf
) -> CheckSpecResponse:
    """The accepted spec, with the dry run's choices. `cache` is None if the check is for another machine."""
    # A fork may take its length and its held-out images from its parent's data.
    if problems := [] if is_fork else list(_count_problems(checked.recipe.spec, checked.listing)):
        raise ProblemError(problems)
    accepted = CheckSpecResponse(
        spec=checked.recipe.spec,
        family=checked.layout.family.name,
        images=min(checked.listing.images, MAX_COUNT),
        warnings=checked.warnings,
        estimate=plan.estimate,
        skipped_checks=[f"{each.field} was not checked: {each.reason}" for each in checked.listing.problems],
    )
    spec, estimate = accepted.spec, accepted.estimate
    spec.microbatch_size, spec.gradient_checkpointing = plan.microbatch_size, plan.gradient_checkpointing
    spec.sharding, spec.model.vae_tiling = plan.sharding, plan.vae_tiling
    if spec.model.offload and not spec.model.HasField("offloaded_blocks"):
        spec.model.offloaded_blocks = plan.offloaded_blocks
    samples = spec.steps * spec.batch_size or spec.epochs * checked.listing.images
    if spec.compile == "auto" and samples < MIN_SAMPLES_TO_COMPILE * spec.processes:
        spec.compile = "never"
    times, steps = plan.eager if spec.compile == "never" else plan.compiled, samples / spec.batch_size
    estimate.step_seconds, estimate.run_seconds = times.planned, steps * times.planned
    accepted.suggestions.extend(_suggestions(checked, times, steps))
    estimate_disk(spec, estimate, checked, plan.bytes_per_text_token, cache_limit if cache else math.inf)
    estimate.download_bytes = checked.download_bytes
    peak, memory = peak_of(estimate), estimate.device_memory_bytes
    if peak > COMFORTABLE_SHARE * memory:
        reason = f"The run's estimated peak memory is {format_memory(peak)} of the device's {format_memory(memory)}."
        accepted.warnings.append(Problem(code="MEMORY_TIGHT", reason=reason, fix="The run may run out of memory."))
    if cache:
        accepted.warnings.extend(check_disk(spec, estimate, checked, cache))
    return accepted


def _suggestions(checked: Checked, times: StepTimes, steps: float) -> Iterator[str]:
    spec, override = checked.recipe.spec, "model.quantization=int8-w8a8"
    saved = times.planned - times.with_int8_products
    takes_more_memory = spec.model.quantization in QUANTIZATIONS and QUANTIZATIONS[spec.model.quantization].bits < 8
    is_worth_it = saved > MIN_SAVED_SHARE * times.planned and saved * steps > MIN_SAVED_SECONDS
    if is_worth_it and not takes_more_memory and allows(spec, override, checked.device, checked.machine):
        yield f"--set {override} would make a step about {saved / times.planned:.0%} shorter, by estimate. {INT8_ERROR}"


def _count_problems(spec: RunSpec, listing: DatasetListing) -> Iterator[Problem]:
    """Problems that the file counts already show. The scan checks again, without the files that it skips."""
    if listing.problems or len(listing.pass_samples) != len(spec.datasets):
        return
    revision = DatasetRevision(datasets=spec.datasets, pass_samples=listing.pass_samples, shards=listing.shards)
    yield from list(epoch_problems(revision)) or length_problems(spec, sum(epoch_counts(revision)))
    subjects = sum(not dataset.prior_preservation for dataset in spec.datasets)
    yield from split_problems(spec, listing.splittable + subjects, listing.splittable)
