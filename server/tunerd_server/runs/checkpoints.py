"""Finds the checkpoint that a request asks for, and keeps it on disk while it is read."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunerd_proto.v1 import RUN_STATE_RUNNING, Checkpoint, Run
from tunerd_server.runs.ledger import Ledger
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.divergence import latest_step_before, noted_divergence


def kept_checkpoint(run: Run, step: int | None) -> Checkpoint:
    """Returns the checkpoint at `step`, or the newest if `step` is None."""
    if kept := [checkpoint for checkpoint in run.checkpoints if step in (None, checkpoint.step)]:
        return kept[-1]
    if not run.checkpoints:
        fix = f"Take one with: tunerd checkpoint {run.id}" if run.state == RUN_STATE_RUNNING else ""
        raise refusal("NO_CHECKPOINT", f"Run {run.id} has not saved a checkpoint yet.", fix)
    steps = ", ".join(str(checkpoint.step) for checkpoint in run.checkpoints)
    raise refusal("NO_CHECKPOINT", f"Run {run.id} has no checkpoint of step {step}.", f"Use one of: {steps}.")


def last_step_before_divergence(ledger: Ledger) -> int | None:
    """Returns None unless the run is stopped at a divergence, and 0 if it has no checkpoint from before it."""
    if not (divergence := noted_divergence(ledger.folder)):
        return None
    with suppress(ProblemError):
        return latest_step_before(divergence, ledger.record.recipe, ledger.folder)
    return 0


def require_before_divergence(ledger: Ledger, step: int) -> None:
    if (good_step := last_step_before_divergence(ledger)) is not None and step > good_step:
        reason = f"Run {ledger.run.id} diverged, and its weights were already affected at step {step}."
        fix = "Lower the learning rate with `tunerd update`, and resume the run."
        raise refusal("NO_CHECKPOINT", reason, f"Use step {good_step}." if good_step else fix)


@contextmanager
def reading_checkpoint(ledger: Ledger, step: int | None) -> Iterator[int]:
    """Locks a checkpoint and yields its step. Lists the disk, since the worker removes old checkpoints as it trains."""
    folder, run = ledger.folder, ledger.run
    for _ in range(2):  # The newest may be replaced between the listing and the lock, but then its successor is there.
        found = kept_checkpoint(Run(id=run.id, state=run.state, checkpoints=folder.checkpoints()), step).step
        with folder.reading_checkpoint(found) as is_there:
            if is_there:
                yield found
                return
    raise refusal("NO_CHECKPOINT", f"Run {run.id}'s checkpoint of step {found} has just been removed.")
