"""Writes a run's checkpoints in the background, and removes the old ones."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from torch import Tensor

from tunerd_proto.internal import Recipe
from tunerd_proto.scores import best_of, ranking_score
from tunerd_proto.units import format_bytes
from tunerd_proto.v1 import Event, Problem
from tunerd_trainer.core.files import disk_full, is_disk_full
from tunerd_trainer.core.journal import spec_at
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.engine.ranks import is_group_broken
from tunerd_trainer.engine.state import TrainState
from tunerd_trainer.hardware.machine import host_has_room
from tunerd_trainer.problems import ProblemError, problem_from
from tunerd_trainer.run.checkpoints.format import write_checkpoint
from tunerd_trainer.run.checkpoints.kept_weights import keep_weights
from tunerd_trainer.run.checkpoints.snapshot import Snapshot, snapshot_of, weights_of
from tunerd_trainer.run.folder import RunFolder

log = logging.getLogger(__name__)

DISK_POLL_SECONDS = 0.5


class CheckpointWriter:
    """Writes one checkpoint at a time. If the disk is full it waits; any other failure is reported, not raised.

    A state that does not fit in host memory is written straight from the device, while training waits.
    """

    def __init__(self, folder: RunFolder, state: TrainState, recipe: Callable[[], Recipe], reporter: Reporter) -> None:
        """`recipe` returns the run's recipe with its current journal."""
        self._folder, self._state, self._recipe, self._reporter = folder, state, recipe, reporter
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[bool] | None = None
        self._has_room, self._closing = threading.Event(), threading.Event()
        self._has_room.set()
        self._waited = 0.0
        self.divergence: ProblemError | None = None  # Set once the weights have been found not to be finite.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._thread.shutdown()

    def save(self, tag: int = 0) -> Future[bool]:
        with self._state.lock:
            return self._start(tag)

    def save_last(self, tag: int) -> None:
        """Safe to call from any thread, even during a step. Keeps the state's lock, so training cannot continue."""
        self._state.lock.acquire()
        self._start(tag)

    def save_if_best(self) -> None:
        """Call it once this step's scores are recorded."""
        self.wait()
        step = self._state.steps_done
        if self._best_of({step, *(each.step for each in self._folder.checkpoints())}) == step:
            with self._state.lock:
                self._start(0, is_best=True)

    def keep_weights(self) -> None:
        """Keeps this step's weights, without the optimizer's state. Returns once they are on disk."""
        self.wait()
        snapshot, whole = self._with_heartbeat(weights_of(self._state)), snapshot_of(self._state)
        keep_weights(self._folder, self._state.steps_done, self._recipe(), snapshot, whole.size, self._reporter)

    def wait(self) -> None:
        if self._writing:
            with self._timed():
                self._writing.result()

    def take_waited_seconds(self) -> float:
        """The time that callers have spent waiting for checkpoints since the last call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def wait_for_room(self) -> None:
        """Blocks while the disk is full, since further steps could not be saved."""
        self._has_room.wait()

    def _start(self, tag: int, *, is_best: bool = False) -> Future[bool]:
        self.wait()  # Two copies of a large state might not fit in the host's memory.
        step = self._state.steps_done
        with self._timed():
            snapshot = None if self._folder.checkpoint(step).exists() else snapshot_of(self._state)
            streams = snapshot is not None and not host_has_room(snapshot.size)
            snapshot = snapshot and self._with_heartbeat(snapshot if streams else snapshot.copied())
        self._writing = self._thread.submit(self._write, step, self._recipe(), snapshot, tag, is_best)
        if streams:
            self.wait()
        return self._writing

    def _best_of(self, steps: Collection[int]) -> int | None:
        scores = (each for each in self._folder.scores().values() if each.step in steps)
        best = best_of(scores, ranking_score(self._state.spec))
        return best.step if best else None

    def _with_heartbeat(self, snapshot: Snapshot) -> Snapshot:
        def fetch(key: str, tensor: Tensor) -> Tensor:
            self._reporter.idle()  # The loop may be waiting for this write.
            return snapshot.fetch(key, tensor)

        return replace(snapshot, fetch=fetch)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started

    def _write(self, step: int, recipe: Recipe, snapshot: Snapshot | None, tag: int, is_best: bool) -> bool:
        try:
            if snapshot:
                self._write_when_there_is_room(step, recipe, snapshot)
            kept = self._folder.checkpoints()
            best = self._best_of({each.step for each in kept})
            for old in kept[: -spec_at(recipe, step).checkpoint.keep]:
                if old.step != best:
                    self._folder.retire(self._folder.checkpoint(old.step))
        except ProblemError as error:
            self.divergence = error
            self._reporter.warn(Problem(code="CHECKPOINT_FAILED", reason=error.problems[0].reason), tag)
            return False
        except Exception as error:
            if is_group_broken(error):
                raise
            log.exception("The checkpoint of step %d failed", step)
            self._reporter.warn(problem_from(error, "CHECKPOINT_FAILED", f"Step {step} was not saved"), tag)
            return False
        if snapshot or tag or is_best:
            self._reporter.event(Event(step=step, checkpoint=kept[-1]), tag)
        return True

    def _write_when_there_is_room(self, step: int, recipe: Recipe, snapshot: Snapshot) -> None:
        size = snapshot.size
        try:
            while True:
                try:
                    return write_checkpoint(self._folder.checkpoint(step), step, recipe, snapshot)
                except Exception as error:
                    if not is_disk_full(error) or self._closing.is_set():
                        raise
                if self._has_room.is_set():
                    self._has_room.clear()
                    problem = disk_full(f"the checkpoint of step {step} ({format_bytes(size)}) in {self._folder.root}")
                    self._reporter.event(Event(waiting_for=problem))
                while not self._closing.wait(DISK_POLL_SECONDS):
                    self._reporter.idle()
                    if shutil.disk_usage(self._folder.root).free >= size:
                        break
        finally:
            if not self._has_room.is_set():
                self._reporter.event(Event(waiting_for=Problem()))
                self._has_room.set()
