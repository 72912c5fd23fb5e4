"""Validates a run while it trains, keeps its held-out losses, and decides from them when and how it ends."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice

from tunerd_proto.internal import Generate, Recipe
from tunerd_proto.v1 import Event, Outcome, RunSpec, Validation
from tunerd_trainer.core.files import is_disk_full
from tunerd_trainer.core.journal import prompts_in, spec_at
from tunerd_trainer.engine.ranks import is_group_broken
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.machine import is_out_of_memory, release_memory
from tunerd_trainer.models.methods.lora_layer import adapter_switched_off
from tunerd_trainer.problems import ProblemError, problem_from
from tunerd_trainer.run.checkpoints.writer import CheckpointWriter
from tunerd_trainer.run.folder import best_of
from tunerd_trainer.run.revisions import remaining_views
from tunerd_trainer.run.validation.gates import gate_results, has_plateaued
from tunerd_trainer.run.validation.validator import Validator
from tunerd_trainer.spec.schedules import is_due

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(
        self, validator: Validator, state: TrainState, checkpoints: CheckpointWriter, recipe: Callable[[], Recipe]
    ) -> None:
        """`recipe` returns the run's recipe with its current journal."""
        self._validator, self._state, self._checkpoints, self._recipe = validator, state, checkpoints, recipe
        self._folder, self._reporter, self._losses = validator.folder, validator.reporter, validator.folder.losses()
        self._first_step = self._validated_step = validator.recipe.first_step

    def measure_loss(self) -> None:
        """Records the held-out loss of the current weights, unless it is already recorded."""
        if self._state.steps_done not in self._losses:
            with self._state.evaluating():
                loss = self._validator.held_out_loss(self._state.modules)
            if loss is not None:
                self._record(loss)

    def validate_first(self) -> None:
        """Validates before the first step. Only this validation's failure ends the run, since no work is lost yet."""
        step = self._state.steps_done
        prompts = prompts_in(spec_at(self._recipe(), step).validation)
        if not prompts and not self._validator.recipe.HasField("held_out"):
            return
        try:
            validation = self._validate(Generate(prompts=prompts))
        except Exception as error:
            if is_disk_full(error) or is_group_broken(error) or (isinstance(error, ProblemError) and error.retryable):
                raise
            log.exception("Validation failed before the first step")
            problem = problem_from(error, "VALIDATION_FAILED", "Validation failed before the first step")
            problem.field, problem.fix = "validation", "Change the validation settings, or remove the prompts."
            raise ProblemError([problem]) from error
        release_memory(self._state.placement.device)
        if validation.HasField("loss"):
            self._record(validation.loss)
            if step:  # A fork's first checkpoint may stay its best.
                self._folder.mark_loss(step, validation.loss)

    def validate_if_missed(self, was_interrupted: bool) -> None:
        """After a restart, runs the periodic validation of the checkpoint's step if it is still needed."""
        step = self._state.steps_done
        spec = spec_at(self._recipe(), step - 1)  # A step's own spec decides its validation.
        # Without this step's loss, the run might stop at another step than it would have without the restart.
        is_needed = was_interrupted or (spec.early_stopping.patience and step not in self._losses)
        if is_needed and is_due(spec.validation.every, step) and step != self._validated_step:
            self.validate_periodically(spec)

    def validate_periodically(self, spec: RunSpec) -> None:
        """Validates, records the held-out loss, and saves a checkpoint if that loss is the best so far."""
        self._validated_step = self._state.steps_done
        if (prompts := prompts_in(spec.validation)) or self._validator.recipe.HasField("held_out"):
            validation = self.try_validation(Generate(prompts=prompts))
            if validation and validation.HasField("loss"):
                self._checkpoints.save_if_best(validation.loss)
                if spec.early_stopping.patience:  # Save first: a restart does not revalidate a recorded step.
                    self._checkpoints.wait()
                self._record(validation.loss)

    def try_validation(self, request: Generate, tag: int = 0) -> Validation | None:
        """Reports the result or the failure. The run continues either way."""
        step, validation = self._state.steps_done, None
        try:
            validation = self._validate(request, tag)
        except Exception as error:
            if is_group_broken(error):
                raise
            log.exception("Validation failed at step %d", step)
            self._reporter.warn(problem_from(error, "VALIDATION_FAILED", f"Validation failed at step {step}"), tag)
        release_memory(self._state.placement.device)
        return validation

    def should_stop_early(self, spec: RunSpec) -> bool:
        steps = range(self._first_step, self._state.steps_done + 1)
        return steps[-1] in self._losses and has_plateaued(self._losses, steps, spec.early_stopping)

    def outcome(self, spec: RunSpec, *, stopped_early: bool) -> Outcome:
        """The run's result, with its gates. The last checkpoint must be on disk."""
        if spec.validation.every and self._validated_step != self._state.steps_done:
            self.validate_periodically(spec)
        self._checkpoints.wait()
        if spec.gates.ListFields():
            self.measure_loss()
        best = best_of(self._folder.checkpoints()) if stopped_early else None
        step = best.step if best else self._state.steps_done
        loss = best.validation_loss if best else self._losses.get(step)
        outcome = Outcome(step=step, stopped_early=stopped_early, loss=loss, base_loss=self._losses.get(0))
        outcome.gates.extend(gate_results(outcome, spec.gates))
        return outcome

    def loss_after_last_step(self) -> float:
        """The loss on one of the last step's images, to check the final weights, which no step has used."""
        from_step = max(self._state.steps_done - 1, self._first_step)
        try:
            with self._state.evaluating():
                views = islice(remaining_views(self._recipe(), self._folder, from_step), 1)
                return self._validator.loss_on(self._state.modules, views) or 0
        except Exception as error:
            # A missing cache entry or an OOM in this check must not fail a finished run.
            if not isinstance(error, ProblemError) and not is_out_of_memory(error):
                raise
            return 0

    def _validate(self, request: Generate, tag: int = 0) -> Validation:
        modules, step = self._state.modules, self._state.steps_done
        settings = spec_at(self._recipe(), step).validation
        with self._state.evaluating(), adapter_switched_off(modules) if request.base else nullcontext():
            validation = self._validator.validate(modules, 0 if request.base else step, request, settings)
        self._reporter.event(Event(step=step, validation=validation), tag)
        return validation

    def _record(self, loss: float) -> None:
        self._folder.add_loss(self._state.steps_done, loss)
        self._losses[self._state.steps_done] = loss
