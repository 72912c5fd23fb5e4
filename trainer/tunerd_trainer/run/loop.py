"""The training loop. Only rank 0 runs it."""

from enum import Enum, auto

from tunerd_proto.internal import Command, Journal
from tunerd_proto.v1 import Event, RunSpec
from tunerd_trainer.core.journal import data_at, length_of, spec_at, timeline
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.windows import is_encoded
from tunerd_trainer.engine.step_runner import StepRunner
from tunerd_trainer.run.checkpoints.writer import CheckpointWriter
from tunerd_trainer.run.control import ControlChannel
from tunerd_trainer.run.divergence import Divergence, not_finite, note_divergence
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.validation.evaluator import Evaluator
from tunerd_trainer.spec.rewarm import rewarm_notice
from tunerd_trainer.spec.schedules import is_due

MAX_SKIPS_IN_A_ROW = 5


class Ending(Enum):
    FINISHED = auto()
    STOPPED_EARLY = auto()
    HANDED_OVER = auto()  # The next step is not encoded, and the encoding needs this process's device.


def run_loop(
    steps: StepRunner,
    control: ControlChannel,
    checkpoints: CheckpointWriter,
    evaluator: Evaluator,
    folder: RunFolder,
    reporter: Reporter,
) -> tuple[RunSpec, Ending]:
    """Trains to the run's end. Returns the spec that is in force then, and why the loop ended."""
    state, skips, revision, waited = steps.state, 0, 0, 0.0
    while True:
        checkpoints.wait_for_room()
        turn = control.next(state.steps_done, reporter.idle)
        if isinstance(turn, Command):
            _execute(turn, control, checkpoints, evaluator)
            continue

        recipe = steps.recipe_with(turn)
        spec = spec_at(recipe, state.steps_done)
        length = length_of(spec, turn)
        is_over = state.steps_done >= length or evaluator.should_stop_early(spec)
        if not is_over and not is_encoded(turn, state.steps_done):
            if turn.hands_over:
                return spec, Ending.HANDED_OVER
            waited += control.wait_for_news(turn, state.steps_done, reporter.idle)
            continue
        revision = _announce_changes(turn, state.steps_done, revision, reporter)
        if is_over:
            return spec, Ending.STOPPED_EARLY if state.steps_done < length else Ending.FINISHED
        if notice := rewarm_notice(recipe, state.steps_done):
            reporter.event(Event(step=state.steps_done, notice=notice))

        report, step = steps.step(turn), state.steps_done
        report.seconds, report.data_wait_seconds, waited = report.seconds + waited, report.data_wait_seconds + waited, 0
        report.checkpoint_wait_seconds = checkpoints.take_waited_seconds()
        reporter.event(Event(step=step, step_done=report))

        skips = skips + 1 if report.skipped else 0
        # A skipped last step counts too, since no later step can show that the weights still work.
        if skips == MAX_SKIPS_IN_A_ROW or (skips and step >= length):
            note_divergence(folder, Divergence(step, last_applied_step=step - skips))
            when = f"{skips} steps in a row, up to step" if skips > 1 else "the last step,"
            raise not_finite(f"The loss or gradient was not finite in {when} {step}.", spec)
        if is_due(spec.checkpoint.every, step) and not skips:
            checkpoints.save()
        if is_due(spec.validation.every, step):
            evaluator.validate_periodically(spec)


def _execute(command: Command, control: ControlChannel, checkpoints: CheckpointWriter, evaluator: Evaluator) -> None:
    if command.HasField("generate"):
        evaluator.try_validation(command.generate, command.tag)
    elif command.release:
        control.hold(False)
    else:
        saved = checkpoints.save(command.tag)
        if command.hold and saved.result():
            control.hold(True)


def _announce_changes(journal: Journal, step: int, last_revision: int, reporter: Reporter) -> int:
    """Reports the swap and the updates that take effect at `step`. Returns the number of the revision in use."""
    if (revision := data_at(journal, step).revision.number) != last_revision:
        reporter.event(Event(step=step, revision_applied=revision))
    for change in timeline(journal):
        if change.step == step and change.keys:
            reporter.event(Event(step=step, update_applied=change.operation_id))
    return revision
