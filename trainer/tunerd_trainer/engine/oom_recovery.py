"""OOM recovery: redoes a step that ran out of memory, with smaller microbatches, checkpointing, then offloading."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tunerd_proto.internal import Change, Journal
from tunerd_proto.v1 import Event, MemoryRelief
from tunerd_trainer.core.choices import ALL_BLOCKS
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.passes import DoesNotFitError
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.machine import pinnable_bytes, release_memory
from tunerd_trainer.models.offloading import Offloader
from tunerd_trainer.problems import refusal

Result = TypeVar("Result")


class OomRecovery:
    """Each recovery goes into the journal with its step, since the way a batch is split decides its rounding."""

    def __init__(self, state: TrainState, journal: Journal, reporter: Reporter) -> None:
        self._state, self._reporter = state, reporter
        self.changes = [change for change in journal.changes if change.HasField("relief")]

    def added_to(self, journal: Journal) -> Journal:
        others = [change for change in journal.changes if not change.HasField("relief")]
        return Journal(changes=others + self.changes)

    def retrying(self, share: Sequence[Microbatch], work: Callable[[Sequence[Microbatch]], Result]) -> Result:
        """Runs `work`, and retries with less memory each time it runs out."""
        state = self._state
        while True:
            recoveries = [change.relief for change in self.changes if change.step <= state.steps_done]
            if any(each.gradient_checkpointing for each in recoveries):
                state.recompute(ALL_BLOCKS)
            if offloader := state.modules.offloader:
                offloader.offload_more(max((each.offloaded_blocks for each in recoveries), default=0))
            try:
                return work([part for each in share for part in _split(each, recoveries)])
            except DoesNotFitError as error:
                recovery = self._next_recovery(error)
            release_memory(state.placement.device)  # After the `except`, whose traceback keeps the pass's tensors.
            self.changes.append(Change(step=state.steps_done, relief=recovery))
            if state.ranks.is_main or state.distribution.is_sharded:
                self._reporter.event(Event(step=state.steps_done, memory_relief=recovery))
            if state.distribution.is_sharded:
                reason = f"Process {state.ranks.rank} ran out of memory, and retrying a sharded step needs a restart."
                raise refusal("OUT_OF_MEMORY", reason, "Lower microbatch_size.")

    def _next_recovery(self, error: DoesNotFitError) -> MemoryRelief:
        if error.samples > 1:
            return MemoryRelief(bucket=str(error.bucket), microbatch_size=(error.samples + 1) // 2)
        if self._state.recomputed_blocks < ALL_BLOCKS:
            return MemoryRelief(bucket=str(error.bucket), microbatch_size=1, gradient_checkpointing=True)
        if (offloader := self._state.modules.offloader) and (most := self._most_blocks(offloader)) > offloader.count:
            return MemoryRelief(bucket=str(error.bucket), microbatch_size=1, offloaded_blocks=most)
        reason = f"One sample of {error.bucket} does not fit on the device, even with gradient checkpointing."
        fix = "If another process uses the device, stop it and resume. Otherwise lower the resolution, or quantize."
        raise refusal("OUT_OF_MEMORY", reason, fix) from error

    def _most_blocks(self, offloader: Offloader) -> int:
        """The number of blocks that the host of every process has room for."""
        ranks = self._state.ranks
        most = offloader.most_blocks(pinnable_bytes(ranks.world_size))
        return -ranks.all_max([-most])[0] if ranks.world_size > 1 else most


def _split(microbatch: Microbatch, recoveries: Sequence[MemoryRelief]) -> list[Microbatch]:
    sizes = [each.microbatch_size for each in recoveries if each.bucket == str(microbatch.bucket)]
    return microbatch.split(min(sizes)) if sizes else [microbatch]
