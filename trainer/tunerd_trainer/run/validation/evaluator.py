"""Validates a run while it trains, records its scores, and decides from them when and how it ends."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from itertools import islice

from tunerd_proto.internal import Generate, Recipe
from tunerd_proto.scores import TITLES, best_of, comparable, measured, ranking_score
from tunerd_proto.v1 import Event, Outcome, RunSpec, Scores, Validation
from tunerd_trainer.core.files import is_disk_full
from tunerd_trainer.core.journal import prompts_in, spec_at
from tunerd_trainer.engine.ranks import is_group_broken
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.machine import is_out_of_memory, release_memory
from tunerd_trainer.models.methods.lora_layer import adapter_switched_off
from tunerd_trainer.problems import ProblemError, problem_from
from tunerd_trainer.run.checkpoints.writer import CheckpointWriter
from tunerd_trainer.run.revisions import views_in
from tunerd_trainer.run.validation.gates import gate_results, has_plateaued
from tunerd_trainer.run.validation.held_out import loss_basis
from tunerd_trainer.run.validation.scoring import Scoring
from tunerd_trainer.spec.schedules import is_due
from tunerd_trainer.spec.scores import gated_scores

log = logging.getLogger(__name__)

BASIS_LENGTH = 16


class Evaluator:
    def __init__(
        self, scoring: Scoring, state: TrainState, checkpoints: CheckpointWriter, recipe: Callable[[], Recipe]
    ) -> None:
        """`recipe` returns the run's recipe with its current journal."""
        self._scoring, self._state, self._checkpoints, self._recipe = scoring, state, checkpoints, recipe
        self._validator = validator = scoring.validator
        self._folder, self._reporter, self._scores = validator.folder, validator.reporter, validator.folder.scores()
        self._first_step = self._validated_step = validator.recipe.first_step

    def measure_base(self) -> None:
        """Call it before a checkpoint is restored. A fork has no other chance to measure the base model."""
        if self._first_step:
            self._measure_loss()
        if self._scoring.lacks_base_images:
            with self._state.evaluating():
                self._scoring.prepare(self._state.modules)
            release_memory(self._state.placement.device)

    def validate_first(self) -> None:
        """Validates before the first step. Only this validation's failure ends the run, since no work is lost yet."""
        step = self._state.steps_done
        prompts = prompts_in(spec_at(self._recipe(), step).validation)
        if not prompts and not self._validator.recipe.HasField("held_out"):
            return
        try:
            self._validate(Generate(prompts=prompts))
        except Exception as error:
            if is_disk_full(error) or is_group_broken(error) or (isinstance(error, ProblemError) and error.retryable):
                raise
            log.exception("Validation failed before the first step")
            problem = problem_from(error, "VALIDATION_FAILED", "Validation failed before the first step")
            problem.field, problem.fix = "validation", "Change the validation settings, or remove the prompts."
            raise ProblemError([problem]) from error
        release_memory(self._state.placement.device)

    def validate_if_missed(self, was_interrupted: bool) -> None:
        """After a restart, runs the periodic validation of the checkpoint's step if it is still needed."""
        step = self._state.steps_done
        spec = spec_at(self._recipe(), step - 1)  # A step's own spec decides its validation.
        # Without this step's score, the run might stop at another step than it would have without the restart.
        is_needed = was_interrupted or (spec.early_stopping.patience and not self._has(ranking_score(spec)))
        if is_needed and is_due(spec.validation.every, step) and step != self._validated_step:
            self.validate_periodically(spec)

    def validate_periodically(self, spec: RunSpec) -> None:
        """Validates, records the scores, and saves a checkpoint if they are the best so far."""
        self._validated_step = self._state.steps_done
        prompts = prompts_in(spec.validation)
        if (prompts or self._validator.recipe.HasField("held_out")) and self.try_validation(Generate(prompts=prompts)):
            self._checkpoints.save_if_best()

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
        return self._has(ranking_score(spec)) and has_plateaued(self._scores, steps, spec)

    def outcome(self, spec: RunSpec, *, stopped_early: bool) -> Outcome:
        """The run's result, with its gates. The last checkpoint must be on disk."""
        step = self._state.steps_done
        if (spec.validation.every or gated_scores(spec) - {"loss"}) and self._validated_step != step:
            self.validate_periodically(spec)
        self._checkpoints.wait()
        if spec.gates.ListFields():
            self._measure_loss()
        kept = (self._scores[each] for each in self._folder.kept_steps() if each in self._scores and each <= step)
        best = best_of(kept, ranking_score(spec)) if stopped_early else None
        result, base = best or self._scores.get(step, Scores(step=step)), self._scores.get(0, Scores())
        loss, base_loss = (measured(each).get("loss") for each in (result, base))
        outcome = Outcome(step=result.step, stopped_early=stopped_early, scores=result, loss=loss, base_loss=base_loss)
        outcome.gates.extend(gate_results(outcome, spec.gates))
        return outcome

    def loss_after_last_step(self) -> float:
        """The loss on one of the last step's images, to check the final weights, which no step has used."""
        from_step = max(self._state.steps_done - 1, self._first_step)
        try:
            with self._state.evaluating():
                views = islice(views_in(self._recipe(), self._folder, from_step, from_step + 1), 1)
                return self._validator.loss_on(self._state.modules, views) or 0
        except Exception as error:
            # A missing cache entry or an OOM in this check must not fail a finished run.
            if not isinstance(error, ProblemError) and not is_out_of_memory(error):
                raise
            return 0

    def _validate(self, request: Generate, tag: int = 0) -> Validation:
        """Reports the validation last, so that whoever sees it can already export its step."""
        modules, step, recipe = self._state.modules, self._state.steps_done, self._recipe()
        settings = spec_at(recipe, step).validation
        with self._state.evaluating(), adapter_switched_off(modules) if request.base else nullcontext():
            validation, basis = self._scoring.validate(modules, 0 if request.base else step, request, settings, recipe)
        if validation.step:
            self._checkpoints.keep_weights()
        if not validation.on_request and (values := measured(validation)):
            self._record(values, basis)
        self._reporter.event(Event(step=step, validation=validation), tag)
        return validation

    def _measure_loss(self) -> None:
        """Records the held-out loss of the current weights, unless it is already recorded."""
        if not self._has("loss"):
            with self._state.evaluating():
                loss = self._validator.held_out_loss(self._state.modules)
            if loss is not None:
                self._record({"loss": loss}, {})

    def _has(self, score: str) -> bool:
        return score in measured(self._scores.get(self._state.steps_done, Scores()))

    def _record(self, values: dict[str, float], basis: dict[str, str]) -> None:
        basis = basis | ({"loss": self._loss_basis} if "loss" in values else {})
        scores = Scores(step=self._state.steps_done, basis={name: each[:BASIS_LENGTH] for name, each in basis.items()})
        for name, value in values.items():
            setattr(scores, name, value)
        self._announce_new_basis(scores)
        self._scores[scores.step] = scores
        self._folder.write_scores(self._scores.values())

    def _announce_new_basis(self, scores: Scores) -> None:
        name = ranking_score(self._state.spec)
        earlier = comparable((each for each in self._scores.values() if each.step < scores.step), name)
        if earlier and name in measured(scores) and earlier[-1] not in comparable([earlier[-1], scores], name):
            notice = f"The {TITLES[name]} is now measured on other prompts or images, so the best step is chosen anew."
            self._reporter.event(Event(notice=notice))

    @cached_property
    def _loss_basis(self) -> str:
        return loss_basis(self._validator.recipe, self._folder)
