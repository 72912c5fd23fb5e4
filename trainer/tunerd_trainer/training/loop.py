"""The training loop."""

import logging
import time

from tunerd_proto.internal.job_pb2 import Change, Command, Draw
from tunerd_proto.v1.run_pb2 import RUN_STATE_RUNNING, Event, StepReport
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.batches import BatchLoader
from tunerd_trainer.journal import total_steps
from tunerd_trainer.machine import peak_memory, release_memory
from tunerd_trainer.problems import ProblemError, problem_from, refusal
from tunerd_trainer.training.checkpoints import CheckpointWriter, restore_newest
from tunerd_trainer.training.schedules import learning_rate
from tunerd_trainer.training.steering import Steering
from tunerd_trainer.training.step import Learner
from tunerd_trainer.training.validation import validate

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 5


def train(context: RunContext, steering: Steering) -> None:
    """Trains from the newest checkpoint to the run's length, and saves the end."""
    spec, reporter, total = context.spec, context.reporter, total_steps(context.recipe)
    reporter.progress("load denoiser", 0, 1)
    learner = Learner.load(context)
    step, revision, skips = restore_newest(context, learner), 0, 0
    reporter.progress("load denoiser", 1, 1)
    if step == 0 and spec.validation.prompts:
        _validate_first(context, learner)
    reporter.event(Event(step=step, state=RUN_STATE_RUNNING))
    with BatchLoader(context) as batches, CheckpointWriter(context, learner) as checkpoints:
        while step < total:
            turn = steering.next(step)
            if isinstance(turn, Command):
                if turn.HasField("draw"):
                    _try_validation(context, learner, step, turn.draw, turn.tag)
                elif turn.checkpoint:
                    checkpoints.save(step, steering.journal, turn.tag)
                elif turn.hold and checkpoints.save(step, steering.journal, turn.tag).result():
                    steering.hold()
                continue
            if turn.revision.number != revision:
                revision = turn.revision.number
                reporter.event(Event(step=step, revision_applied=revision))
            report = _take_step(context, learner, batches, step, turn)
            step, skips = step + 1, skips + 1 if report.skipped else 0
            reporter.event(Event(step=step, step_done=report))
            if skips == min(MOST_SKIPS_IN_A_ROW, total):
                reason = f"The loss or gradient was not finite in {skips} steps in a row, up to step {step}."
                raise refusal("NOT_FINITE", reason, "Lower optimizer.learning_rate, or use precision bf16 or fp32.")
            if _due(spec.checkpoint.every, step) and not skips:
                checkpoints.save(step, steering.journal)
            if step == total and not checkpoints.save(step, steering.journal).result():
                raise refusal("CHECKPOINT_FAILED", "The last checkpoint was not written.", "Make room, and resume.")
            if (
                spec.validation.prompts
                and spec.validation.every
                and (_due(spec.validation.every, step) or step == total)
            ):
                _try_validation(context, learner, step, Draw(prompts=spec.validation.prompts))


def _take_step(context: RunContext, learner: Learner, batches: BatchLoader, step: int, change: Change) -> StepReport:
    started, total = time.perf_counter(), total_steps(context.recipe)
    batch = batches.get(step, change)
    waited = time.perf_counter() - started
    if step + 1 < total:
        batches.prefetch(step + 1, change)
    report = learner.step(step, batch, learning_rate(context.spec.optimizer, step, total))
    report.seconds, report.data_wait_seconds = time.perf_counter() - started, waited
    report.memory_bytes = peak_memory(context.placement.device)
    return report


def _validate_first(context: RunContext, learner: Learner) -> None:
    """The handshake's last stage: the one validation whose failure ends a run, which has yet to lose anything."""
    try:
        drawn = validate(context, learner.denoiser, 0, Draw(prompts=context.spec.validation.prompts))
    except Exception as error:
        log.exception("Validation failed before the first step")
        problem = problem_from(error, "VALIDATION_FAILED", "Validation does not work")
        problem.field, problem.fix = "validation", "Change its settings, or leave out its prompts."
        raise ProblemError([problem], transient=getattr(error, "transient", False)) from error
    context.reporter.event(Event(validation=drawn))
    release_memory(context.placement.device)


def _try_validation(context: RunContext, learner: Learner, step: int, draw: Draw, tag: int = 0) -> None:
    try:
        context.reporter.event(Event(step=step, validation=validate(context, learner.denoiser, step, draw)), tag)
    except Exception as error:
        log.exception("Validation failed at step %d", step)
        context.reporter.warn(problem_from(error, "VALIDATION_FAILED", f"Validation failed at step {step}"), tag)
    release_memory(context.placement.device)


def _due(every: int, step: int) -> bool:
    return every > 0 and step % every == 0
