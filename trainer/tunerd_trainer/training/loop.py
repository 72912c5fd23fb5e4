"""The training loop."""

import math
from contextlib import closing
from dataclasses import replace
from itertools import islice

from tunerd_proto.internal.job_pb2 import Command, Draw, Job, Order
from tunerd_proto.internal.stored_pb2 import Journal, Recipe
from tunerd_proto.v1.run_pb2 import RUN_STATE_RUNNING, Event, Outcome, Problem
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.checkpoints.format import newest_sound_step, restore
from tunerd_trainer.checkpoints.writer import CheckpointWriter
from tunerd_trainer.hardware.machine import is_out_of_memory
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.run.divergence import Divergence, not_finite, note_divergence
from tunerd_trainer.run.journal import data_at, length_of, spec_at, timeline
from tunerd_trainer.run.reporting import Reporter
from tunerd_trainer.training.steering import Steering
from tunerd_trainer.training.step import Learner
from tunerd_trainer.training.stepper import Stepper
from tunerd_trainer.validation.held_out import mean_loss
from tunerd_trainer.validation.judge import Judge
from tunerd_trainer.validation.prompts import prompts_in
from tunerd_trainer.validation.validate import try_validation, validate_first

MOST_SKIPS_IN_A_ROW = 5


def train(context: RunContext, steering: Steering, *, validate_if_due: bool = False) -> Outcome:
    """Trains from the newest checkpoint to the run's end, and saves that. Of several processes, the first does this."""
    job = Job(recipe=context.recipe, run_folder=str(context.folder.root), cache_folder=str(context.cache.folder))
    context.ranks.tell(Order(load=job))
    context.reporter.progress("load denoiser", 0, 1)
    learner = Learner.load(context)
    judge = Judge(context, learner)
    if context.recipe.first_step:  # Its first validation is not of the base model, which is loaded only now.
        judge.measure()
    context.ranks.tell(Order(begin=(saved := newest_sound_step(context))))
    restore(context, learner, saved)
    context.reporter.progress("load denoiser", 1, 1)
    with closing(Stepper(context, learner)) as stepper, CheckpointWriter(context, learner) as checkpoints:
        stepper.warm_up()
        if saved == context.recipe.first_step:
            validation = validate_first(context, learner)
            if validation and validation.HasField("loss"):
                judge.record(validation.loss)
                if saved:  # It may stay the best.
                    context.folder.mark_loss(saved, validation.loss)
        return _Loop(context, steering, learner, stepper, checkpoints, judge).run(validate_if_due)


class _Loop:
    def __init__(
        self,
        context: RunContext,
        steering: Steering,
        learner: Learner,
        stepper: Stepper,
        checkpoints: CheckpointWriter,
        judge: Judge,
    ) -> None:
        self._context, self._steering, self._reporter = context, steering, context.reporter
        self._learner, self._stepper, self._checkpoints, self._judge = learner, stepper, checkpoints, judge
        self._revision, self._validated_step = 0, context.recipe.first_step

    def run(self, validate_if_due: bool) -> Outcome:
        learner, skips = self._learner, 0
        self._begin(validate_if_due)
        while True:
            self._checkpoints.wait_for_room()
            turn = self._steering.next(learner.steps_done, self._reporter.idle)
            if isinstance(turn, Command):
                self._obey(turn)
                continue
            spec = spec_at(Recipe(spec=self._context.spec, journal=turn), learner.steps_done)
            length = length_of(spec, turn)
            self._announce(turn)
            if learner.steps_done >= length or self._judge.says_stop(spec):
                return self._finish(spec, stopped_early=learner.steps_done < length)
            report = self._stepper.step(turn)
            report.checkpoint_wait_seconds = self._checkpoints.take_waited_seconds()
            self._reporter.event(Event(step=learner.steps_done, step_done=report))
            skips = skips + 1 if report.skipped else 0
            # At the end, no later step can show that the weights still work.
            if skips == MOST_SKIPS_IN_A_ROW or (skips and learner.steps_done >= length):
                steps = f"{skips} steps in a row, to step" if skips > 1 else "the last step,"
                reason = f"The loss or gradient was not finite in {steps} {learner.steps_done}."
                raise self._diverged(not_finite(reason, spec), skips)
            if _due(spec.checkpoint.every, learner.steps_done) and not skips:
                self._checkpoints.save(self._recipe())
            if _due(spec.validation.every, learner.steps_done):
                self._validate(spec)

    def _begin(self, validate_if_due: bool) -> None:
        step = self._learner.steps_done
        self._context.folder.divergence.unlink(missing_ok=True)
        if not self._learner.copies.is_sharded:  # Shards can be collected only between steps.
            self._steering.on_abandon = lambda tag: self._checkpoints.save_last(self._recipe(), tag)
        self._reporter.event(Event(step=step, state=RUN_STATE_RUNNING))
        spec = spec_at(self._context.recipe, step - 1)  # A step's own spec decides its validation.
        # Without this step's loss, the run might stop elsewhere than its undisturbed twin.
        is_needed = spec.early_stopping.patience and not self._judge.knows(step)
        if (validate_if_due or is_needed) and _due(spec.validation.every, step) and step != self._validated_step:
            self._validate(spec)

    def _finish(self, spec: RunSpec, *, stopped_early: bool) -> Outcome:
        step = self._learner.steps_done
        if not self._checkpoints.save(self._recipe()).result():
            if self._checkpoints.divergence:
                raise self._diverged(self._checkpoints.divergence)
            raise refusal("CHECKPOINT_FAILED", "The last checkpoint was not written.", "Mend the cause, and resume.")
        if spec.validation.every and self._validated_step != step:
            self._validate(spec)
        self._checkpoints.wait()
        outcome = self._judge.outcome(spec, stopped_early=stopped_early)
        if not math.isfinite(outcome.loss if outcome.HasField("loss") else self._try_last_update()):
            raise self._diverged(not_finite(f"The weights after step {step} give a loss that is not finite.", spec))
        if outcome.HasField("base_loss") and (ours := outcome.loss) > (base := outcome.base_loss):
            reason = f"The result's held-out loss, {ours:.6g}, is above the base model's, {base:.6g}."
            self._reporter.warn(Problem(code="NO_IMPROVEMENT", reason=reason))
        self._reporter.event(Event(step=step, outcome=outcome))
        return outcome

    def _try_last_update(self) -> float:
        """The loss on one of the last step's images, since no step has used the weights that it left."""
        context, step = replace(self._context, recipe=self._recipe()), self._learner.steps_done
        try:
            with self._learner.evaluating():
                views = list(islice(context.views_to_come(max(step - 1, context.recipe.first_step)), 1))
                return mean_loss(replace(context, reporter=Reporter()), self._learner.denoiser, views) or 0
        except Exception as error:
            # An image that the cache has lost, or too little memory, must not cost a run its result.
            if not isinstance(error, ProblemError) and not is_out_of_memory(error):
                raise
            return 0

    def _diverged(self, error: ProblemError, skips: int = 0) -> ProblemError:
        step = self._learner.steps_done
        note_divergence(self._context.folder, Divergence(step, last_applied_step=step - skips))
        return error

    def _obey(self, command: Command) -> None:
        if command.HasField("draw"):
            try_validation(self._context, self._learner, self._recipe(), command.draw, command.tag)
        elif command.release:
            self._steering.hold(False)
        else:
            saved = self._checkpoints.save(self._recipe(), command.tag)
            if command.hold and saved.result():
                self._steering.hold(True)

    def _announce(self, journal: Journal) -> None:
        step = self._learner.steps_done
        if (revision := data_at(journal, step).revision.number) != self._revision:
            self._revision = revision
            self._reporter.event(Event(step=step, revision_applied=revision))
        for change in timeline(journal):
            if change.step == step and change.keys:
                self._reporter.event(Event(step=step, update_applied=change.operation_id))

    def _validate(self, spec: RunSpec) -> None:
        self._validated_step = self._learner.steps_done
        if (prompts := prompts_in(spec.validation)) or self._context.recipe.HasField("held_out"):
            validation = try_validation(self._context, self._learner, self._recipe(), Draw(prompts=prompts))
            if validation and validation.HasField("loss"):
                self._checkpoints.save_if_best(self._recipe(), validation.loss)
                if spec.early_stopping.patience:  # A restart may not validate a known step, so its mark comes first.
                    self._checkpoints.wait()
                self._judge.record(validation.loss)

    def _recipe(self) -> Recipe:
        recipe = Recipe()
        recipe.CopyFrom(self._context.recipe)
        recipe.journal.CopyFrom(self._stepper.relief.added_to(self._steering.journal))
        return recipe


def _due(every: int, step: int) -> bool:
    return every > 0 and step % every == 0
