"""Checks that the disk has room for a run's model, cache, checkpoints and export."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from tunerd_proto.internal import DatasetListing
from tunerd_proto.scores import holds_out
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import Estimate, Problem, RunSpec
from tunerd_trainer.core.choices import ADAPTERS
from tunerd_trainer.core.journal import prompts_in
from tunerd_trainer.core.text_settings import encodes_captions_live
from tunerd_trainer.core.windows import UNLIMITED, cache_too_small, min_window_bytes, sample_bytes
from tunerd_trainer.data.cache_use import bytes_cached_for
from tunerd_trainer.data.shard_sets import FIRST_SAMPLES
from tunerd_trainer.data.split import split_count
from tunerd_trainer.handshake.check import Checked
from tunerd_trainer.problems import ProblemError, fixable, refusal
from tunerd_trainer.spec.weights_budget import weights_budget

# For the length of a caption that is cached without padding. English has about four bytes in a token.
BYTES_PER_TOKEN, TEMPLATE_TOKENS = 3, 16
SCAN_BYTES = 250  # What a run keeps of each streamed sample, besides its caption.


def estimate_disk(
    spec: RunSpec, estimate: Estimate, checked: Checked, bytes_per_text_token: int, cache_limit: float
) -> None:
    """Completes `estimate`, which so far counts only the trained weights for the export, and the longest caption.

    Raises if the data needs windows, and they do not fit within `cache_limit`.
    """
    listing, references = checked.listing, checked.layout.family.references
    unused_tokens = max(0, spec.model.max_text_tokens - listing.caption_bytes // BYTES_PER_TOKEN - TEMPLATE_TOKENS)
    estimate.cached_caption_bytes -= unused_tokens * bytes_per_text_token
    estimate.step_weights_bytes = estimate.export_bytes * (2 if spec.ema.decay else 1)
    estimate.export_bytes = estimate.export_bytes * (2 if spec.method in ADAPTERS else 1) + checked.copied_bytes
    captions = 0 if encodes_captions_live(spec) else listing.captions
    if references and references.reach_text_encoder and checked.layout.largest_references(spec):
        captions = max(captions, listing.latents) + (listing.latents if spec.caption_dropout else 0)
    reached = spec.steps * spec.batch_size or math.inf
    cache_bytes = (
        min(listing.latents, reached) * estimate.cached_image_bytes
        + min(captions, reached) * estimate.cached_caption_bytes
    )
    if listing.shards or cache_bytes > cache_limit:
        _require_room_for_windows(spec, estimate, listing, cache_limit)
    scans = min(listing.images, reached) * (SCAN_BYTES + listing.caption_bytes) if listing.shards else 0
    run_bytes = _run_bytes(spec, estimate) + _kept_weights_bytes(spec, estimate, checked) + scans
    estimate.disk_bytes = int(min(run_bytes + min(cache_bytes + listing.shard_copy_bytes, cache_limit), UNLIMITED))


def check_disk(spec: RunSpec, estimate: Estimate, checked: Checked, cache: Path) -> Iterator[Problem]:
    """Raises if the run cannot work. Yields a warning if only the weights of its validated steps lack room."""
    free, own = _free_after_download(estimate.download_bytes, cache, checked.hub_cache), _run_bytes(spec, estimate)
    if estimate.disk_bytes <= free:
        return
    weights = _kept_weights_bytes(spec, estimate, checked)
    cached = max(0, estimate.disk_bytes - own - weights - bytes_cached_for(spec, cache))
    if cached + own > free:
        needs = {"cache entries": cached, "checkpoints": own - estimate.export_bytes, "export": estimate.export_bytes}
        listed = ", ".join(f"{format_bytes(size)} for its {what}" for what, size in needs.items())
        reason = f"The run needs {listed}, but only {format_bytes(free)} is free in {cache}."
        fewer = [["checkpoint.keep=1"]] if cached + _run_bytes(spec, estimate, keep=1) <= free else []
        problem = fixable("DISK_TOO_SMALL", "checkpoint.keep" if fewer else "datasets", reason, *fewer)
        bound = (
            "set a --cache-size that fits, so that the data is encoded a window at a time; or " if own < free else ""
        )
        problem.fix = problem.fix or f"Free some space; or {bound}give the daemon a --state-dir on a larger disk."
        raise ProblemError([problem])
    if cached + own + weights > free:
        sizes = f"{format_bytes(weights)}, but only {format_bytes(free - cached - own)} is left for them"
        reason, fix = f"The weights of the validated steps need {sizes}.", "Free some space, or validate less often."
        yield Problem(code="WEIGHTS_NOT_KEPT", field="checkpoint.weights_budget", reason=reason, fix=fix)


def _require_room_for_windows(spec: RunSpec, estimate: Estimate, listing: DatasetListing, limit: float) -> None:
    splittable = min(listing.splittable, FIRST_SAMPLES) if listing.shards else listing.splittable
    held_out = (listing.held_out + split_count(spec.validation.split, splittable)) * sample_bytes(estimate)
    window = min_window_bytes(spec, estimate, listing.shard_copy_bytes)
    if problem := cache_too_small(limit, window, held_out, listing.shard_copy_bytes):
        raise ProblemError([problem])


def _kept_weights_bytes(spec: RunSpec, estimate: Estimate, checked: Checked) -> int:
    validation, size = spec.validation, estimate.step_weights_bytes
    if not (size and validation.every and (prompts_in(validation) or holds_out(spec))):
        return 0
    steps = spec.steps or spec.epochs * sum(checked.listing.pass_samples) / spec.batch_size
    return int(min(math.ceil(steps / validation.every), weights_budget(spec) / size)) * size


def _run_bytes(spec: RunSpec, estimate: Estimate, keep: int = 0) -> int:
    """Counts one checkpoint more than are kept, since the newest is written before the oldest is removed."""
    most = (keep or spec.checkpoint.keep) + 1
    taken = spec.steps // spec.checkpoint.every + 1 if spec.checkpoint.every else 1
    return (most if spec.HasField("epochs") else min(taken, most)) * estimate.checkpoint_bytes + estimate.export_bytes


def _free_after_download(download: int, cache: Path, hub_cache: str | None) -> int:
    """The free space on the cache's disk, which the Hub's cache may share. Refuses a model that does not fit."""
    ours, hubs = (_nearest_folder(path) for path in (cache, Path(hub_cache or constants.HF_HUB_CACHE)))
    if download and download > (free := shutil.disk_usage(hubs).free):
        reason = f"Downloading the model needs {format_bytes(download)}, but {hubs} has {format_bytes(free)} free."
        fix = "Free some space, or give the daemon an HF_HOME on a larger disk."
        raise refusal("DISK_TOO_SMALL", reason, fix, field="model.path")
    return shutil.disk_usage(ours).free - (download if download and ours.stat().st_dev == hubs.stat().st_dev else 0)


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if os.path.exists(folder))  # noqa: PTH110
