"""Data that is streamed, or too large for the cache, is encoded a window of steps at a time. These are their rules."""

import math

from tunerd_proto.internal import Change, Journal, Recipe, Window
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import DatasetRevision, Estimate, Problem, RunSpec
from tunerd_trainer.core.journal import data_at, spans, total_steps

# The first window is short, so that training starts soon. The longest is bounded by the memory of its jobs.
FIRST_SAMPLES, GROWTH, MAX_SAMPLES = 256, 4, 2**16
MIN_STEPS = 4
UNLIMITED = 2**62  # In bytes, for a message.
WINDOWS_IN_CACHE = 3  # One is trained on and one is encoded. The third leaves room for a swap, and for other files.


def is_windowed(journal: Journal, revision: DatasetRevision) -> bool:
    return bool(revision.shards) or revision.number in journal.windows


def window_of(journal: Journal, revision: DatasetRevision) -> Window:
    return journal.windows.get(revision.number, Window())


def is_encoded(journal: Journal, step: int) -> bool:
    """Whether the samples of the step after `step` are in the cache."""
    change = data_at(journal, step)
    return not is_windowed(journal, change.revision) or step - change.step < window_of(journal, change.revision).ready


def next_to_encode(recipe: Recipe, step: int) -> tuple[Change, range] | None:
    """The first revision from `step` on whose windows do not reach its end, and the steps that are left of it."""
    for change, steps in spans(recipe.journal, step, total_steps(recipe)):
        left = range(max(steps.start, change.step + window_of(recipe.journal, change.revision).ready), steps.stop)
        if left and is_windowed(recipe.journal, change.revision):
            return change, left
    return None


def max_window_steps(spec: RunSpec, earlier_windows: int) -> int:
    samples = min(FIRST_SAMPLES * GROWTH ** min(earlier_windows, 8), MAX_SAMPLES)
    return max(MIN_STEPS, math.ceil(samples / spec.batch_size))


def sample_bytes(estimate: Estimate) -> int:
    return estimate.cached_image_bytes + estimate.cached_caption_bytes


def min_window_bytes(spec: RunSpec, estimate: Estimate, shard_copy_bytes: int) -> int:
    return MIN_STEPS * spec.batch_size * sample_bytes(estimate) + shard_copy_bytes


def free_bytes(limit: float, entries: float, others: float) -> float:
    """The room for new entries. Other files that cannot be pruned, such as a large upload, never take all of it."""
    left = limit - entries
    return left - min(others, left / WINDOWS_IN_CACHE) if left > 0 else 0


def cache_too_small(limit: float, window_bytes: int, held_out_bytes: int, shard_copy_bytes: int) -> Problem | None:
    if limit >= (needed := WINDOWS_IN_CACHE * window_bytes + held_out_bytes):
        return None
    copies = f", with {format_bytes(shard_copy_bytes)} of shards" if shard_copy_bytes else ""
    held_out = f", and {format_bytes(held_out_bytes)} for the held-out images" if held_out_bytes else ""
    reason = (
        "The data is encoded a window at a time, and --cache-size has no room "
        f"for {WINDOWS_IN_CACHE} windows of {format_bytes(window_bytes)} ({MIN_STEPS} steps{copies}){held_out}."
    )
    smaller = "batch_size or the dataset's shard_group" if shard_copy_bytes else "batch_size"
    fix = f"Raise --cache-size to {_rounded_up(needed)}, or lower {smaller}."
    return Problem(code="CACHE_TOO_SMALL", field="datasets", reason=reason, fix=fix)


def step_too_large(needed: int) -> Problem:
    reason = f"One step, with the shards that it reads, needs {format_bytes(needed)}: too much for --cache-size."
    fix = f"Raise --cache-size to {_rounded_up(WINDOWS_IN_CACHE * needed)}, or lower the dataset's shard_group."
    return Problem(code="CACHE_TOO_SMALL", field="datasets", reason=reason, fix=fix)


def _rounded_up(size: int) -> str:
    unit, name = (10**9, "GB") if size > 10**10 else (10**6, "MB") if size > 10**7 else (10**3, "kB")
    return f"{math.ceil(size / unit)}{name}"
