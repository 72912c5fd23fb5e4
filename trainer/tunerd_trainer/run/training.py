"""Setup and teardown around the training loop on rank 0, and the command loop for the other ranks."""

import math
from contextlib import closing
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch

from tunerd_proto.internal import Job, RankCommand, Recipe
from tunerd_proto.v1 import RUN_STATE_RUNNING, Event, Outcome, Scores
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.batches import BatchLoader
from tunerd_trainer.data.cache import Cache
from tunerd_trainer.data.encoder import Encoder, encoder_for
from tunerd_trainer.engine.ranks import Ranks
from tunerd_trainer.engine.shards import share_module
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.engine.step_runner import StepRunner
from tunerd_trainer.hardware.machine import claim_device
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.checkpoints.format import latest_valid_step, restore
from tunerd_trainer.run.checkpoints.snapshot import snapshot_of
from tunerd_trainer.run.checkpoints.writer import CheckpointWriter
from tunerd_trainer.run.control import ControlChannel
from tunerd_trainer.run.divergence import Divergence, not_finite, note_divergence
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.loop import Ending, run_loop
from tunerd_trainer.run.revisions import plan_of
from tunerd_trainer.run.validation.evaluator import Evaluator
from tunerd_trainer.run.validation.gates import worse_than_base
from tunerd_trainer.run.validation.held_out import write_held_out_names
from tunerd_trainer.run.validation.scoring import Scoring


def load_step_runner(job: Job, model: BaseModel, encoder: Encoder, reporter: Reporter, ranks: Ranks) -> StepRunner:
    """Builds this rank's step runner, with the base model's weights. No checkpoint is restored yet."""
    spec, placement = job.recipe.spec, Placement.of(job.recipe.spec, job.device)
    state = TrainState.load(model, spec, placement, ranks)
    plans = partial(plan_of, job.recipe, RunFolder(Path(job.run_folder)))
    batches = BatchLoader(spec, model.family, encoder, plans, ranks.share_of(spec.batch_size), placement)
    return StepRunner(state, model.family, batches, job.recipe, reporter)


def train_to_the_end(
    steps: StepRunner, scoring: Scoring, control: ControlChannel, *, validate_if_due: bool
) -> Outcome | None:
    """Trains from the newest valid checkpoint, and saves the last step. Returns None if that only ends a window."""
    validator = scoring.validator
    state, folder, reporter, first_step = steps.state, validator.folder, validator.reporter, validator.recipe.first_step

    def current_recipe() -> Recipe:
        recipe = deepcopy(validator.recipe)
        recipe.journal.CopyFrom(steps.oom_recovery.added_to(control.journal))
        return recipe

    with CheckpointWriter(folder, state, current_recipe, reporter) as checkpoints:
        evaluator = Evaluator(scoring, state, checkpoints, current_recipe)
        write_held_out_names(validator.recipe, folder)
        if saved := latest_valid_step(folder, first_step, reporter):
            evaluator.measure_base()
        state.ranks.broadcast_command(RankCommand(begin=saved))
        restore(state, folder, saved, reporter)
        reporter.progress("load denoiser", 1, 1)
        steps.warm_up()
        if saved == first_step:
            evaluator.validate_first()
        folder.divergence.unlink(missing_ok=True)
        if not state.distribution.is_sharded:  # Shards can be gathered only between steps.
            control.on_abandon = checkpoints.save_last
        reporter.event(Event(step=saved, state=RUN_STATE_RUNNING))
        evaluator.validate_if_missed(was_interrupted=validate_if_due)

        spec, ending = run_loop(steps, control, checkpoints, evaluator, folder, reporter)

        step = state.steps_done
        if not checkpoints.save().result():
            if not checkpoints.divergence:
                reason = f"The checkpoint of step {step}, where training stops, could not be written."
                raise refusal("CHECKPOINT_FAILED", reason, "Fix the cause that the last warning gives, and resume.")
            note_divergence(folder, Divergence(step, last_applied_step=step))
            raise checkpoints.divergence
        if ending is Ending.HANDED_OVER:
            return None
        outcome = evaluator.outcome(spec, stopped_early=ending is Ending.STOPPED_EARLY)
        if not math.isfinite(outcome.loss if outcome.HasField("loss") else evaluator.loss_after_last_step()):
            note_divergence(folder, Divergence(step, last_applied_step=step))
            raise not_finite(f"The weights after step {step} give a loss that is not finite.", spec)
    for warning in worse_than_base(outcome.scores, folder.scores().get(0, Scores()), spec):
        reporter.warn(warning)
    reporter.event(Event(step=step, outcome=outcome))
    return outcome


def follow(job: Job, ranks: Ranks, device: str, reporter: Reporter) -> None:
    """The command loop for ranks above 0, once rank 0 has sent them `job`. They write none of the run's files."""
    job.device = device
    claim_device(torch.device(device), job.recipe.spec)
    for folder in (job.recipe.model.folder, job.run_folder, job.cache_folder):
        if not Path(folder).is_dir():
            fix = "Mount the state folder and the models at the same paths on every node."
            raise refusal("STORAGE_NOT_SHARED", f"Process {ranks.rank} cannot see {folder}.", fix)
    model, placement = BaseModel(job.recipe), Placement.of(job.recipe.spec, device)
    encoder = encoder_for(Cache.of(Path(job.cache_folder), job.recipe), model, placement)
    with closing(load_step_runner(job, model, encoder, reporter, ranks)) as steps:
        state, snapshot = steps.state, None
        while not (command := ranks.receive_command()).end:
            if command.HasField("share_module"):
                share_module(state.modules.denoiser.get_submodule(command.share_module))
            elif command.HasField("share_tensor"):
                snapshot = snapshot or snapshot_of(state)
                snapshot.tensors[command.share_tensor].full_tensor()  # type: ignore[attr-defined]
            elif command.HasField("use_average"):
                state.use_average(command.use_average)
            elif command.HasField("step"):
                snapshot = None
                steps.step(command.step)
            else:
                restore(state, RunFolder(Path(job.run_folder)), command.begin, reporter)
                steps.warm_up()
