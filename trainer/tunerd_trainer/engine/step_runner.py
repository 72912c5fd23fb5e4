"""The part of the training loop that every process runs: reads the journal, loads a batch and takes a step."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from tunerd_proto.internal import Journal, RankCommand, Recipe
from tunerd_proto.v1 import StepReport
from tunerd_trainer.core.buckets import buckets_in
from tunerd_trainer.core.journal import data_at, length_of, spec_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.windows import is_encoded
from tunerd_trainer.data.batches import BatchLoader
from tunerd_trainer.data.microbatches import Microbatch, example_microbatch
from tunerd_trainer.engine.oom_recovery import OomRecovery, Result
from tunerd_trainer.engine.passes import BackwardError
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.engine.step import compute_gradient, optimizer_step
from tunerd_trainer.hardware.machine import peak_memory
from tunerd_trainer.models.compilation import CompiledBlocks
from tunerd_trainer.models.family import Family
from tunerd_trainer.models.modules import blocks_of
from tunerd_trainer.spec.optimizer import text_peak_rate
from tunerd_trainer.spec.rewarm import rewarm_at
from tunerd_trainer.spec.schedules import learning_rate


class StepRunner:
    def __init__(
        self, state: TrainState, family: Family, batches: BatchLoader, recipe: Recipe, reporter: Reporter
    ) -> None:
        self.state, self._family, self._batches, self._reporter = state, family, batches, reporter
        self.oom_recovery = OomRecovery(state, recipe.journal, reporter)
        self._start = Recipe(spec=state.spec, first_step=recipe.first_step, parent_position=recipe.parent_position)
        self._compiled: CompiledBlocks | None = None

    def close(self) -> None:
        self._batches.close()

    def recipe_with(self, journal: Journal) -> Recipe:
        """The parts of the run's recipe that decide a step's settings and learning rate."""
        recipe = Recipe(journal=journal)
        recipe.MergeFrom(self._start)
        return recipe

    def warm_up(self) -> None:
        """Compiles on the same shapes at every start, since a graph's first shapes decide its kernels and rounding."""
        state, spec, layout = self.state, self.state.spec, self._family.layout
        if spec.compile == "never":
            return
        blocks = blocks_of(state.modules, layout.family.transformer_blocks)
        self._compiled = CompiledBlocks(blocks, self._reporter.warn if spec.compile == "auto" else None)
        largest = buckets_in(spec, layout.canvas)[-1]
        sizes = sorted({1, min(2, spec.microbatch_size, math.ceil(spec.batch_size / state.ranks.world_size))})
        for size in self._reporter.track("compile", sizes) if state.ranks.is_main else sizes:
            example = example_microbatch(self._family, spec, largest, size)
            self._retrying([example], partial(compute_gradient, state))
        state.optimizer.zero_grad()

    def step(self, journal: Journal) -> StepReport:
        state, step, started = self.state, self.state.steps_done, time.perf_counter()
        state.ranks.broadcast_command(RankCommand(step=journal))
        recipe = self.recipe_with(journal)
        spec, data = spec_at(recipe, step), data_at(journal, step)
        length, requested = length_of(spec, journal), time.perf_counter()
        share = self._batches.get(step, data)
        waited = time.perf_counter() - requested
        if step + 1 < length and data_at(journal, step + 1).step == data.step and is_encoded(journal, step + 1):
            self._batches.prefetch(step + 1, data)
        rate = learning_rate(spec.optimizer, step, length, rewarm_at(recipe, step))
        text_ratio = text_peak_rate(spec) / spec.optimizer.learning_rate
        report = self._retrying(share, partial(optimizer_step, state, learning_rate=rate, text_ratio=text_ratio))
        report.seconds, report.data_wait_seconds = time.perf_counter() - started, waited
        report.memory_peak_bytes = peak_memory(state.placement.device)
        return report

    def _retrying(self, share: Sequence[Microbatch], work: Callable[[Sequence[Microbatch]], Result]) -> Result:
        """Redoes `work` uncompiled if its backward pass fails. Shards cannot: the others wait in a collective."""
        try:
            return self.oom_recovery.retrying(share, work)
        except BackwardError as error:
            if not self._compiled:
                raise
            self._compiled.give_up(error, can_continue=not self.state.distribution.is_sharded)
        self._compiled = None
        return self.oom_recovery.retrying(share, work)
