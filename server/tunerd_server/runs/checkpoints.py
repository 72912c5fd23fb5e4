"""Finds the kept step that a request asks for, and keeps it on disk while it is read."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunerd_proto.names import full_id
from tunerd_proto.v1 import RUN_STATE_RUNNING, Checkpoint, Run
from tunerd_server.runs.ledger import Ledger
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.divergence import latest_step_before, noted_divergence

MAX_LISTED_STEPS = 20


def newest_checkpoint(run: Run) -> Checkpoint:
    if not run.checkpoints:
        fix = f"Take one with: tunerd checkpoint {full_id(run)}" if run.state == RUN_STATE_RUNNING else ""
        raise refusal("NO_CHECKPOINT", f"Run {run.id} has not saved a checkpoint yet.", fix)
    return run.checkpoints[-1]


def kept_step(run: Run, step: int | None) -> int:
    """Returns `step` if it is kept. For None: the newest checkpoint or, before the first, the newest kept step."""
    if not run.kept_steps or (step is None and run.checkpoints):
        return newest_checkpoint(run).step
    if step is None or step in run.kept_steps:
        return step or run.kept_steps[-1]
    nearest = sorted(sorted(run.kept_steps, key=lambda each: abs(each - step))[:MAX_LISTED_STEPS])
    fix = f"Use one of: {', '.join(map(str, nearest))}."
    raise refusal("NO_CHECKPOINT", f"Run {run.id} has no checkpoint or kept weights of step {step}.", fix)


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
def reading_step(ledger: Ledger, step: int | None) -> Iterator[int]:
    """Locks a kept step and yields it. Lists the disk, since the worker removes old checkpoints as it trains."""
    folder, run = ledger.folder, ledger.run
    for _ in range(2):  # The newest may be replaced between the listing and the lock, but then its successor is there.
        on_disk = Run(
            id=run.id,
            tenant=run.tenant,
            state=run.state,
            checkpoints=folder.checkpoints(),
            kept_steps=folder.kept_steps(),
        )
        with folder.reading(found := kept_step(on_disk, step)) as is_there:
            if is_there:
                yield found
                return
    raise refusal("NO_CHECKPOINT", f"Run {run.id}'s checkpoint of step {found} has just been removed.")
