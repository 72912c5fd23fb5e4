"""A pause at a given step. The step is reserved in the journal, so that the worker waits there for the pause."""

from tunerd_proto.internal import Command, OperationRecord
from tunerd_proto.v1 import RUN_STATE_PAUSED, RUN_STATE_RUNNING
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.states import ENDED, require_state, require_step_ahead
from tunerd_server.runs.training import Training
from tunerd_trainer.problems import ProblemError, refusal


async def reserve_pause(record: OperationRecord, ledger: Ledger, training: Training) -> None:
    """Stores the operation, or raises if the run cannot stop at its step."""
    step, run = record.pause.at_step, ledger.run
    async with training.editing_journal() as first_free:
        require_state(run, "pause")
        require_step_ahead(step, first_free)
        if 0 < run.total_steps <= step:
            reason = f"The run ends at step {run.total_steps}, so it cannot pause at step {step}."
            raise refusal("STEP_PASSED", reason, "Choose an earlier step.", field="at_step")
        with ledger.change():
            record.operation.step = step
            ledger.journal.changes.add(operation_id=record.operation.id, step=step, reserved=True)
            ledger.put(record)


async def pause_at_step(record: OperationRecord, ledger: Ledger, training: Training) -> None:
    """If the daemon stops meanwhile, the step stays reserved, and the next start calls this again."""
    try:
        await _until_saved_at(record.pause.at_step, ledger, training)
        await training.pause(record.pause.hold)
    except ProblemError:
        await _release(record, ledger, training)
        raise
    await _release(record, ledger, training)


async def _until_saved_at(step: int, ledger: Ledger, training: Training) -> None:
    """The worker saves only after the step's validation, in which it may die and go back to an earlier step."""
    run = ledger.run
    while True:
        # Not while PREPARING: after a restart at this step, its validation may be yet to do.
        await ledger.until(
            lambda: run.state in ENDED or (run.step >= step and run.state in (RUN_STATE_RUNNING, RUN_STATE_PAUSED))
        )
        require_state(run, "pause")
        try:
            answer = await training.ask(Command(checkpoint=True))
        except ProblemError as error:
            if error.problems[0].code != "WORKER_DIED":
                raise
        else:
            if (answer.event.checkpoint.step if answer else run.step) >= step:
                return


async def _release(record: OperationRecord, ledger: Ledger, training: Training) -> None:
    async with training.editing_journal():
        with ledger.change():
            ledger.unreserve(record.operation.id)
