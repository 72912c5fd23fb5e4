"""Puts the handshake's stages together, and checks the disk."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_token

from tunerd_proto.internal.job_pb2 import Rehearsal, Survey
from tunerd_proto.v1.capabilities_pb2 import Estimate
from tunerd_proto.v1.run_pb2 import Problem
from tunerd_proto.v1.service_pb2 import CheckSpecResponse
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.data.cache_use import LATENTS, TEXTS
from tunerd_trainer.handshake.check import Checked
from tunerd_trainer.handshake.fitting import COMFORTABLE_SHARE, amount, peak_of
from tunerd_trainer.problems import ProblemError, mendable, refusal
from tunerd_trainer.storage.interface import HUB_SCHEME

# For each process. Published gains are a quarter of a step or more, against a few minutes to compile.
SAMPLES_THAT_REPAY_COMPILING = 2000


def verdict(checked: Checked, rehearsal: Rehearsal, cache: Path | None) -> CheckSpecResponse:
    """The accepted spec, with the rehearsal's choices. Without a `cache`, it is for another machine."""
    accepted = CheckSpecResponse(
        spec=checked.recipe.spec,
        family=checked.layout.family.name,
        images=checked.survey.images,
        warnings=checked.warnings,
        estimate=rehearsal.estimate,
        skipped_checks=[f"{each.field} was not checked: {each.reason}" for each in checked.survey.problems],
    )
    spec, estimate = accepted.spec, accepted.estimate
    spec.microbatch_size, spec.gradient_checkpointing = rehearsal.microbatch_size, rehearsal.gradient_checkpointing
    spec.sharding = rehearsal.sharding
    samples = spec.steps * spec.batch_size or spec.epochs * checked.survey.images
    if spec.compile == "auto" and samples < SAMPLES_THAT_REPAY_COMPILING * spec.processes:
        spec.compile = "never"
    estimate.disk_bytes = _checkpoint_bytes(spec, estimate) + _cache_bytes(spec, estimate, checked.survey)
    estimate.download_bytes = checked.download_bytes
    peak, memory = peak_of(estimate), estimate.device_memory_bytes
    if peak > COMFORTABLE_SHARE * memory:
        reason = f"The run should peak at {amount(peak)} of the device's {amount(memory)}."
        accepted.warnings.append(Problem(code="MEMORY_TIGHT", reason=reason, fix="It may run out."))
    if cache:
        _require_disk(spec, estimate, cache, _free_after_download(checked.download_bytes, cache))
        if spec.export.path.startswith(HUB_SCHEME) and not get_token():
            reason, fix = "The daemon has no Hub token, so the push will fail.", "Give it an HF_TOKEN that may write."
            accepted.warnings.append(Problem(code="NO_HUB_TOKEN", field="export.path", reason=reason, fix=fix))
    return accepted


def _checkpoint_bytes(spec: RunSpec, estimate: Estimate) -> int:
    """The newest is written before the oldest goes. An export shares its weights with a checkpoint, or is small."""
    taken = spec.steps // spec.checkpoint.every + 1 if spec.checkpoint.every else 1
    count = spec.checkpoint.keep + 1 if spec.HasField("epochs") else min(taken, spec.checkpoint.keep + 1)
    return count * estimate.checkpoint_bytes


def _cache_bytes(spec: RunSpec, estimate: Estimate, survey: Survey) -> int:
    reached = spec.steps * spec.batch_size or math.inf
    latents, captions = (int(min(count, reached)) for count in (survey.latents, survey.captions))
    return latents * estimate.cached_image_bytes + captions * estimate.cached_caption_bytes


def _free_after_download(download: int, cache: Path) -> int:
    """The room on the cache's disk, which the Hub's cache may share. Refuses a model that does not fit."""
    ours, hubs = (_nearest_folder(path) for path in (cache, Path(constants.HF_HUB_CACHE)))
    if download and download > (free := shutil.disk_usage(hubs).free):
        reason = f"The model needs {amount(download)} more, but {constants.HF_HUB_CACHE} has {amount(free)} free."
        fix = "Make room, or give the daemon an HF_HOME on a larger disk."
        raise refusal("DISK_TOO_SMALL", reason, fix, field="model.path")
    return shutil.disk_usage(ours).free - (download if download and ours.stat().st_dev == hubs.stat().st_dev else 0)


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if os.path.exists(folder))  # noqa: PTH110


def _require_disk(spec: RunSpec, estimate: Estimate, cache: Path, free: int) -> None:
    if estimate.disk_bytes <= free:
        return
    # The cache may hold this very data.
    held = 0
    for path in (path for kind in (LATENTS, TEXTS) for path in (cache / kind).glob("*/*")):
        with suppress(FileNotFoundError):  # It may be being pruned.
            held += path.stat().st_size
    saved = _checkpoint_bytes(spec, estimate)
    cached = max(0, estimate.disk_bytes - saved - held)
    if cached + saved > free:
        needs = f"The cache needs {amount(cached)} more and the checkpoints {amount(saved)}"
        reason = f"{needs}, but {cache} has {amount(free)} for them."
        fewer = [["checkpoint.keep=1"]] if cached + 2 * estimate.checkpoint_bytes <= free else []
        problem = mendable("DISK_TOO_SMALL", "checkpoint.keep" if fewer else "datasets", reason, *fewer)
        problem.fix = problem.fix or "Make room, or give the daemon a --state-dir on a larger disk."
        raise ProblemError([problem])
