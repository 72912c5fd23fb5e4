"""What every piece of a run's work starts from."""

from dataclasses import dataclass
from pathlib import Path

from tunerd_proto.internal.job_pb2 import Recipe
from tunerd_proto.v1.run_pb2 import DatasetRevision
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.data.cache import Cache
from tunerd_trainer.data.manifest import Sample, read_manifest
from tunerd_trainer.data.mixing import epoch_counts
from tunerd_trainer.data.plan import Plan
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.reporting import Reporter
from tunerd_trainer.run_folder import RunFolder
from tunerd_trainer.training.placement import Placement


@dataclass(frozen=True)
class RunContext:
    recipe: Recipe
    folder: RunFolder
    model: BaseModel
    placement: Placement
    cache: Cache
    reporter: Reporter

    @classmethod
    def of(cls, recipe: Recipe, folder: Path, cache: Path, device: str, reporter: Reporter) -> "RunContext":
        """Loads no weights."""
        model, placement = BaseModel(recipe), Placement.of(recipe.spec, device)
        return cls(
            recipe, RunFolder(folder), model, placement, Cache.of(cache, recipe, model.layout, placement), reporter
        )

    @property
    def spec(self) -> RunSpec:
        """As the run was created. For what an update can change, ask `journal.spec_at`."""
        return self.recipe.spec

    def held_out(self) -> list[Sample]:
        return read_manifest(self.folder.manifest(0)) if self.recipe.HasField("held_out") else []

    def plan(self, revision: DatasetRevision) -> Plan:
        samples = read_manifest(self.folder.manifest(revision.scan))
        return Plan(samples, epoch_counts(revision), self.spec.batch_size, self.spec.seed, revision.number)
