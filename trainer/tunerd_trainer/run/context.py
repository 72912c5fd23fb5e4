"""What every piece of a run's work starts from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunerd_proto.internal.stored_pb2 import Recipe
from tunerd_proto.v1.run_pb2 import DatasetRevision
from tunerd_proto.v1.spec_pb2 import RunSpec
from tunerd_trainer.data.cache import Cache
from tunerd_trainer.data.manifest import manifest_of
from tunerd_trainer.data.mixing import epoch_counts
from tunerd_trainer.data.plan import Plan
from tunerd_trainer.data.samples import View, plain_view
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.parallel.ranks import ALONE, Ranks
from tunerd_trainer.run.folder import RunFolder
from tunerd_trainer.run.journal import spans, total_steps
from tunerd_trainer.run.reporting import Reporter
from tunerd_trainer.training.placement import Placement


@dataclass(frozen=True)
class RunContext:
    recipe: Recipe
    folder: RunFolder
    model: BaseModel
    placement: Placement
    cache: Cache
    reporter: Reporter
    ranks: Ranks = ALONE

    @classmethod
    def of(
        cls, recipe: Recipe, folder: Path, cache: Path, device: str, reporter: Reporter, ranks: Ranks = ALONE
    ) -> "RunContext":
        """Loads no weights."""
        model, placement = BaseModel(recipe), Placement.of(recipe.spec, device)
        entries = Cache.of(cache, recipe, model.layout, placement)
        return cls(recipe, RunFolder(folder), model, placement, entries, reporter, ranks)

    @property
    def spec(self) -> RunSpec:
        """As the run was created. For what an update can change, ask `journal.spec_at`."""
        return self.recipe.spec

    def held_out(self) -> list[View]:
        samples = manifest_of(self.folder, self.recipe.held_out) if self.recipe.HasField("held_out") else ()
        return list(map(plain_view, samples))

    def plan(self, revision: DatasetRevision) -> Plan:
        manifest = manifest_of(self.folder, revision)
        return Plan(manifest, epoch_counts(revision), self.spec.batch_size, self.spec.seed, revision.number)

    def views_to_come(self, from_step: int) -> Iterator[View]:
        """What the run will need from the cache once `from_step` steps are done."""
        for change, steps in spans(self.recipe.journal, from_step, total_steps(self.recipe)):
            if steps:
                yield from self.plan(change.revision).reached(
                    range(steps.start - change.step, steps.stop - change.step)
                )
        yield from self.held_out()
