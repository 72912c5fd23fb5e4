"""Keeps one run training: queues for a device, prepares, starts the worker, and starts it again if it dies."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tunerd_proto.internal.job_pb2 import Command, Encode, Job, Report, Result
from tunerd_proto.v1.run_pb2 import (
    RUN_STATE_FAILED,
    RUN_STATE_PAUSED,
    RUN_STATE_PREPARING,
    RUN_STATE_QUEUED,
    RUN_STATE_RUNNING,
    RUN_STATE_SUCCEEDED,
    Event,
    Progress,
)
from tunerd_server.devices import Claim
from tunerd_server.processes import Process
from tunerd_server.resources import Resources
from tunerd_server.runs.jobs import Jobs, retry_or_raise
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.states import ACTIVE, require_state
from tunerd_trainer.handshake.fitting import COMFORTABLE_SHARE, peak_of
from tunerd_trainer.problems import ProblemError, problem_from, refusal

log = logging.getLogger(__name__)

# Within a run's place in the queue, its side jobs come first: its training may be about to wait for one.
SIDE_JOB, TRAINING = 0, 1


class Training:
    def __init__(self, ledger: Ledger, jobs: Jobs, resources: Resources, on_finished: Callable[[], None]) -> None:
        self._ledger, self._jobs, self._resources, self._on_finished = ledger, jobs, resources, on_finished
        self._task: asyncio.Task[None] | None = None
        self._claim: Claim | None = None
        self._worker: Process | None = None
        self._stopping, self._editing = asyncio.Lock(), asyncio.Lock()

    def start(self) -> None:
        self._ledger.enter(RUN_STATE_QUEUED)
        self._task = asyncio.create_task(self._drive())

    def kill(self) -> None:
        """From here on the training changes no state. `wait` returns when its process has gone."""
        if self._task and not self._task.cancelling():
            self._task.cancel()

    async def wait(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def save_and_stop(self) -> None:
        """If the checkpoint cannot be written, this raises and the run trains on."""
        if self._worker and self._ledger.run.state == RUN_STATE_RUNNING:
            answer = await self._worker.ask(Command(hold=True))
            if answer and answer.event.HasField("warning"):
                raise ProblemError([answer.event.warning])
        self.kill()
        await self.wait()

    async def pause(self) -> None:
        async with self._stopping:
            await self.save_and_stop()
            require_state(self._ledger.run, "pause")  # It may have ended first.
            if self._ledger.run.state != RUN_STATE_PAUSED:
                self._ledger.enter(RUN_STATE_PAUSED)

    async def ask(self, command: Command) -> Report | None:
        """Has the worker carry out a command, once there is one. None if the run is not active."""
        run = self._ledger.run
        while True:
            await self._ledger.until(
                lambda: run.state not in ACTIVE or (run.state == RUN_STATE_RUNNING and self._worker)
            )
            if not (worker := self._worker) or run.state not in ACTIVE:
                return None
            if answer := await worker.ask(command):
                if answer.event.HasField("warning"):
                    raise ProblemError([answer.event.warning])
                return answer
            if worker.failed:  # Perhaps of this very command, so it is not given to the next worker.
                raise refusal("WORKER_DIED", "The worker failed before it answered.", "The run's log says why.")

    @asynccontextmanager
    async def editing_journal(self) -> AsyncIterator[int]:
        """Yields the first step from which a change can still hold. The block must not await."""
        async with self._editing:
            try:
                worker, first_free = None, 0
                while self._worker and self._worker is not worker:
                    worker = self._worker
                    answer = await worker.ask(Command(fence=True))
                    first_free = answer.fenced_step if answer else 0
                yield max(first_free, self._ledger.record.furthest_step)
            finally:
                if self._worker:
                    self._worker.send(Command(journal=self._ledger.record.journal))

    async def run_beside(self, task: Job) -> Result:
        """Runs a job on a spare device; else beside the worker, if there is room; else in the worker's place."""
        pool, run = self._resources.devices, self._ledger.run

        async def on(device: str, reserved_bytes: int = 0) -> Result:
            job = Job(device=device, reserved_bytes=reserved_bytes)
            job.MergeFrom(task)
            return await self._jobs.run(job)

        if run.spec.device == "cpu":
            return await on("cpu")
        with pool.use(self._new_claim(SIDE_JOB)) as spare:
            if spare.device:
                return await on(spare.device)
        if self._claim and self._claim.device and task.HasField("encode"):
            peak = max(peak_of(run.estimate), run.last_step.memory_bytes)
            with pool.use(self._claim) as own:
                try:
                    return await on(own.device, int(peak / COMFORTABLE_SHARE))
                except ProblemError as error:
                    if error.problems[0].code not in ("NO_ROOM", "OUT_OF_MEMORY"):
                        raise
        with pool.use(self._new_claim(SIDE_JOB)) as claim:
            async with self._stopping:
                if not claim.device and self._claim and self._claim.device:
                    self._ledger.emit(
                        Event(notice=f"Lending {self._claim.device} to the encoders; training goes on after.")
                    )
                    await self.save_and_stop()
                    if run.state in ACTIVE:
                        self.start()
            await claim.granted.wait()
            return await on(claim.device)

    def _new_claim(self, role: int) -> Claim:
        return Claim(self._ledger.run.spec.device, (self._ledger.record.ticket, role))

    async def _drive(self) -> None:
        ledger = self._ledger
        try:
            try:
                with self._resources.devices.use(self._new_claim(TRAINING)) as self._claim:
                    await self._claim.granted.wait()
                    await self._train_to_the_end(self._claim.device)
            finally:
                self._claim, ledger.run.device = None, ""
            await self._jobs.export(ledger.run.total_steps)
        except ProblemError as error:
            ledger.enter(RUN_STATE_FAILED, error.problems)
        except Exception as error:
            log.exception("Run %s failed in the daemon", ledger.run.id)
            ledger.enter(RUN_STATE_FAILED, [problem_from(error, "INTERNAL", "The daemon failed")])
        else:
            with ledger.change():
                self._on_finished()
                ledger.enter(RUN_STATE_SUCCEEDED)

    async def _train_to_the_end(self, device: str) -> None:
        ledger, failures, cause = self._ledger, 0, ""
        while True:
            furthest = ledger.record.furthest_step
            try:
                return await self._attempt(device, verify_cache=cause == "CACHE_DAMAGED")
            except ProblemError as error:
                cause = error.problems[0].code
                failures = 1 if ledger.record.furthest_step > furthest else failures + 1
                await retry_or_raise(ledger, error, failures)

    async def _attempt(self, device: str, *, verify_cache: bool) -> None:
        ledger, run = self._ledger, self._ledger.run
        run.attempt, run.device = run.attempt + 1, device
        ledger.enter(RUN_STATE_PREPARING)
        if await (handshake := self._resources.handshake).needs_probe(run.spec, device):
            ledger.emit(Event(progress=Progress(phase="probe", total=1)))
            await handshake.probe(run.spec, device, ledger.folder.log)
            ledger.emit(Event(progress=Progress(phase="probe", done=1, total=1)))
        await self._jobs.pin_model()
        await self._jobs.scan_first_datasets()
        wanted = Encode(from_step=run.step, prompts=run.spec.validation.prompts, verify=verify_cache)
        await self._jobs.run(Job(encode=wanted, device=device))
        async with self._resources.launcher.launch(ledger.folder.log) as worker:
            worker.send(self._jobs.complete(Job(train=True, device=device)))
            self._worker = worker
            try:
                await worker.result(ledger.emit)
            finally:
                self._worker = None
