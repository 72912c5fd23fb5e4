"""Reads a run's journal: which data holds at which step, and when the run ends."""

from fractions import Fraction
from math import ceil, inf

from tunerd_proto.internal.job_pb2 import Change, Journal, Recipe


def total_steps(recipe: Recipe) -> int:
    spec = recipe.spec
    if spec.HasField("steps"):
        return spec.steps
    if not any(change.HasField("revision") for change in recipe.journal.changes):
        return 0
    # Exact, or 1.1 epochs of 10 samples would round up to 12 steps.
    return ceil(Fraction(str(spec.epochs)) * recipe.journal.changes[0].revision.samples / spec.batch_size)


def change_at(journal: Journal, step: int) -> Change:
    """The change in force once `step` steps are done."""
    return [change for change in _timeline(journal) if change.step <= step][-1]


def spans(journal: Journal, start: int, stop: int) -> list[tuple[Change, range]]:
    """Each prepared change, with the steps between `start` and `stop` that it governs.

    A change that is still being prepared may yet fail, so it does not cut short the one before it.
    """
    ready = [change for change in _timeline(journal) if change.HasField("revision")]
    ends = [*(change.step for change in ready[1:]), stop]
    return [(change, range(max(change.step, start), min(end, stop))) for change, end in zip(ready, ends, strict=False)]


def _timeline(journal: Journal) -> list[Change]:
    """Of two at one step, the later request wins. Revisions are numbered in that order, once they are prepared."""
    return sorted(journal.changes, key=lambda change: (change.step, change.revision.number or inf))
