"""Finds the checkpoint that a request asks for, and keeps it on disk while it is read."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunerd_proto.v1 import RUN_STATE_RUNNING, Checkpoint, Run
from tunerd_server.runs.ledger import Ledger
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.divergence import latest_step_before, noted_divergence


def kept_checkpoint(run: Run, step: int | None) -> Checkpoint:
    """With no step, the newest."""
    if kept := [checkpoint for checkpoint in run.checkpoints if step in (None, checkpoint.step)]:
        return kept[-1]
    if not run.checkpoints:
        fix = f"Take one with: tunerd checkpoint {run.id}" if run.state == RUN_STATE_RUNNING else ""
        raise refusal("NO_CHECKPOINT", f"Run {run.id} has no checkpoint, since it has saved no step.", fix)
    steps = ", ".join(str(checkpoint.step) for checkpoint in run.checkpoints)
    raise refusal("NO_CHECKPOINT", f"Run {run.id} has no checkpoint of step {step}.", f"Use one of: {steps}.")


def last_step_before_divergence(ledger: Ledger) -> int | None:
    """None unless the run stands where it diverged. 0 if it has no checkpoint from before that."""
    if not (divergence := noted_divergence(ledger.folder)):
        return None
    with suppress(ProblemError):
        return latest_step_before(divergence, ledger.record.recipe, ledger.folder)
    return 0


def require_before_divergence(ledger: Ledger, step: int) -> None:
    if (sound := last_step_before_divergence(ledger)) is not None and step > sound:
        reason = f"Run {ledger.run.id} diverged, and its weights were already going wrong at step {step}."
        fix = "Give it a lower rate with `tunerd update`, and resume it."
        raise refusal("NO_CHECKPOINT", reason, f"Use step {sound}." if sound else fix)


@contextmanager
def reading_checkpoint(ledger: Ledger, step: int | None) -> Iterator[int]:
    """Yields its step. The worker removes old checkpoints as it trains, so this goes by the disk."""
    folder, run = ledger.folder, ledger.run
    for _ in range(2):  # The newest may be replaced between the listing and the lock, but then its successor is there.
        found = kept_checkpoint(Run(id=run.id, state=run.state, checkpoints=folder.checkpoints()), step).step
        with folder.reading_checkpoint(found) as is_there:
            if is_there:
                yield found
                return
    raise refusal("NO_CHECKPOINT", f"The checkpoint of step {found} was removed just now.")
