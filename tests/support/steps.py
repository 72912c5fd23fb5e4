"""A run that is ready to train, for tests that take its steps by hand."""

import copy
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunerd_proto.internal.job_pb2 import Generate, Job
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.batches import BatchLoader
from tunerd_trainer.data.cache import Cache
from tunerd_trainer.data.encoder import encoder_for
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.library import prepare, train
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.run import stages
from tunerd_trainer.run.checkpoints.format import restore
from tunerd_trainer.run.control import ControlChannel
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.revisions import held_out_views, manifest_of, plan_of


@dataclass(frozen=True)
class PreparedRun:
    job: Job
    reporter: Reporter

    recipe = property(lambda self: self.job.recipe)
    spec = property(lambda self: self.job.recipe.spec)
    folder = property(lambda self: RunFolder(Path(self.job.run_folder)))
    model = property(lambda self: BaseModel(self.recipe))
    placement = property(lambda self: Placement.of(self.spec, self.job.device))
    cache = property(lambda self: Cache.of(Path(self.job.cache_folder), self.recipe))
    encoder = property(lambda self: encoder_for(self.cache, self.model, self.placement))

    def changed(self, **fields):
        (job := copy.deepcopy(self.job)).MergeFrom(Job(**fields))
        return PreparedRun(job, self.reporter)

    def first_plan(self):
        return plan_of(self.recipe, self.folder, self.recipe.journal.changes[0].revision)

    def samples(self):
        return list(manifest_of(self.folder, self.recipe.journal.changes[0].revision))

    def held_out(self):
        return held_out_views(self.recipe, self.folder)

    def load_state(self):
        return TrainState.load(self.model, self.spec, self.placement)

    def batch(self, step=0, encoder=None):
        spec, encoder = self.spec, encoder or self.encoder
        plans = partial(plan_of, self.recipe, self.folder)
        on_host = Placement.of(spec, "cpu")
        with closing(BatchLoader(spec, self.model.family, encoder, plans, range(spec.batch_size), on_host)) as batches:
            return batches.get(step, self.recipe.journal.changes[0])

    def train(self):
        return stages.train(self.job, ControlChannel(self.recipe.journal), self.reporter)

    def validate(self, state, step, prompts):
        validator = stages.validator_of(self.job, self.reporter)
        return validator.validate(state.modules, step, Generate(prompts=prompts), self.spec.validation)


def prepare_run(spec, folder, on_event=lambda event: None, **options):
    reporter = Reporter(lambda report: report.HasField("event") and on_event(report.event))
    return PreparedRun(prepare(spec, folder, on_event=on_event, **options), reporter)


def saved_denoiser(spec, folder):
    """With the weights of the run's newest checkpoint."""
    prepared = prepare_run(spec, folder)
    restore(state := prepared.load_state(), prepared.folder, prepared.folder.saved_step(), prepared.reporter)
    return state.modules.denoiser


def trained_bytes(spec, folder, **options):
    """Trains, and returns the last checkpoint's weights."""
    train(spec, folder, **options)
    return (RunFolder(folder).checkpoint(RunFolder(folder).saved_step()) / "weights.safetensors").read_bytes()


def single_samples(batch):
    return [one for microbatch in batch for one in microbatch.split(1)]
