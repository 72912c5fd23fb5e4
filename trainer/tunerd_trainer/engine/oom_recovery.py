"""OOM recovery: redoes a step that ran out of memory, with smaller microbatches, checkpointing, then offloading."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tunerd_proto.internal import Change, Journal
from tunerd_proto.v1 import Event, MemoryRelief, Problem
from tunerd_trainer.core.choices import ALL_BLOCKS
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.microbatches import Microbatch
from tunerd_trainer.engine.passes import DoesNotFitError
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.machine import host_can_pin, release_memory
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
            try:
                return work([part for each in share for part in _split(each, recoveries)])
            except DoesNotFitError as error:
                recovery = self._next_recovery(error)
            release_memory(state.placement.device)  # After the `except`, whose traceback keeps the pass's tensors.
            if not recovery:
                self._offload_all()
                continue
            self.changes.append(Change(step=state.steps_done, relief=recovery))
            if state.ranks.is_main or state.distribution.is_sharded:
                self._reporter.event(Event(step=state.steps_done, memory_relief=recovery))
            if state.distribution.is_sharded:
                reason = f"Process {state.ranks.rank} ran out of memory, and retrying a sharded step needs a restart."
                raise refusal("OUT_OF_MEMORY", reason, "Lower microbatch_size.")

    def _next_recovery(self, error: DoesNotFitError) -> MemoryRelief | None:
        """None if only offloading is left. That changes no bit, so it needs no entry in the journal."""
        if error.samples > 1:
            return MemoryRelief(bucket=str(error.bucket), microbatch_size=(error.samples + 1) // 2)
        if self._state.recomputed_blocks < ALL_BLOCKS:
            return MemoryRelief(bucket=str(error.bucket), microbatch_size=1, gradient_checkpointing=True)
        offloader = self._state.modules.offloader
        if offloader and offloader.resident_bytes() and host_can_pin(offloader.resident_bytes()):
            return None
        reason = f"One image of {error.bucket} does not fit on the device, even with gradient checkpointing."
        fix = "If another process uses the device, stop it and resume. Otherwise lower the resolution, or quantize."
        raise refusal("OUT_OF_MEMORY", reason, fix) from error

    def _offload_all(self) -> None:
        assert self._state.modules.offloader
        self._state.modules.offloader.offload_all()
        if self._state.ranks.is_main:
            reason = "A step ran out of memory, so all blocks are offloaded from here on."
            self._reporter.warn(Problem(code="MEMORY_TIGHT", field="model.offloaded_blocks", reason=reason))


def _split(microbatch: Microbatch, recoveries: Sequence[MemoryRelief]) -> list[Microbatch]:
    sizes = [each.microbatch_size for each in recoveries if each.bucket == str(microbatch.bucket)]
    return microbatch.split(min(sizes)) if sizes else [microbatch]
