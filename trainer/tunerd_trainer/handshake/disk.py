"""Checks that the disk has room for a run's model, cache, checkpoints and export."""

import math
import os
import shutil
from pathlib import Path

from huggingface_hub import constants

from tunerd_proto.internal import DatasetListing
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import Estimate, RunSpec
from tunerd_trainer.core.choices import ADAPTERS
from tunerd_trainer.data.cache_use import bytes_cached_for
from tunerd_trainer.problems import ProblemError, fixable, refusal


def estimate_disk(spec: RunSpec, estimate: Estimate, listing: DatasetListing, copied_bytes: int) -> None:
    """Completes `estimate`, whose `export_bytes` so far counts only the trained weights."""
    estimate.export_bytes = estimate.export_bytes * (2 if spec.method in ADAPTERS else 1) + copied_bytes
    estimate.disk_bytes = min(_run_bytes(spec, estimate) + _cache_bytes(spec, estimate, listing), 2**63 - 1)


def require_disk(spec: RunSpec, estimate: Estimate, cache: Path) -> None:
    free, own = _free_after_download(estimate.download_bytes, cache), _run_bytes(spec, estimate)
    if estimate.disk_bytes <= free:
        return
    cached = max(0, estimate.disk_bytes - own - bytes_cached_for(spec, cache))
    if cached + own > free:
        needs = {"cache entries": cached, "checkpoints": own - estimate.export_bytes, "export": estimate.export_bytes}
        listed = ", ".join(f"{format_bytes(size)} for its {what}" for what, size in needs.items())
        reason = f"The run needs {listed}, but only {format_bytes(free)} is free in {cache}."
        fewer = [["checkpoint.keep=1"]] if cached + _run_bytes(spec, estimate, keep=1) <= free else []
        problem = fixable("DISK_TOO_SMALL", "checkpoint.keep" if fewer else "datasets", reason, *fewer)
        problem.fix = problem.fix or "Free some space, or give the daemon a --state-dir on a larger disk."
        raise ProblemError([problem])


def _run_bytes(spec: RunSpec, estimate: Estimate, keep: int = 0) -> int:
    """Counts one checkpoint more than are kept, since the newest is written before the oldest is removed."""
    most = (keep or spec.checkpoint.keep) + 1
    taken = spec.steps // spec.checkpoint.every + 1 if spec.checkpoint.every else 1
    return (most if spec.HasField("epochs") else min(taken, most)) * estimate.checkpoint_bytes + estimate.export_bytes


def _cache_bytes(spec: RunSpec, estimate: Estimate, listing: DatasetListing) -> int:
    reached = spec.steps * spec.batch_size or math.inf
    latents, captions = (int(min(count, reached)) for count in (listing.latents, listing.captions))
    return latents * estimate.cached_image_bytes + captions * estimate.cached_caption_bytes


def _free_after_download(download: int, cache: Path) -> int:
    """The free space on the cache's disk, which the Hub's cache may share. Refuses a model that does not fit."""
    ours, hubs = (_nearest_folder(path) for path in (cache, Path(constants.HF_HUB_CACHE)))
    if download and download > (free := shutil.disk_usage(hubs).free):
        reason = f"Downloading the model needs {format_bytes(download)}, but {hubs} has {format_bytes(free)} free."
        fix = "Free some space, or give the daemon an HF_HOME on a larger disk."
        raise refusal("DISK_TOO_SMALL", reason, fix, field="model.path")
    return shutil.disk_usage(ours).free - (download if download and ours.stat().st_dev == hubs.stat().st_dev else 0)


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if os.path.exists(folder))  # noqa: PTH110
