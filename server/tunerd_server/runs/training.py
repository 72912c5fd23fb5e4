"""Keeps one run training: queues for a device, prepares, starts the worker, and starts it again if it dies."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from tunerd_proto.internal import Command, Encode, Job, OperationRecord, Report, Result, Train
from tunerd_proto.v1 import Event, ExportSpec, Problem, Progress, run_pb2
from tunerd_proto.version import VERSION
from tunerd_server.jobs.claims import Claim, Evict
from tunerd_server.jobs.encoding import MAX_CPU_SHARES
from tunerd_server.jobs.launcher import Process, first_of
from tunerd_server.runs.baselines import emit_with_baseline
from tunerd_server.runs.exports import Exports
from tunerd_server.runs.jobs import Jobs, Retries
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_server.runs.states import ACTIVE, ENDED, require_state
from tunerd_server.runs.tracking import tracking
from tunerd_server.runs.windows import Windows
from tunerd_server.runs.worker_group import start_workers
from tunerd_server.tenants.limits import require_devices_allowed, time_limit_problem
from tunerd_trainer.core.choices import COMFORTABLE_SHARE
from tunerd_trainer.core.journal import prompts_of
from tunerd_trainer.handshake.check import process_problems
from tunerd_trainer.handshake.memory_sizes import peak_of
from tunerd_trainer.problems import ProblemError, problem_from, refusal
from tunerd_trainer.run.validation.gates import missed_gates

log = logging.getLogger(__name__)

PING_SECONDS, FROZEN_SECONDS = 1, 10


class Training:
    def __init__(
        self,
        ledger: Ledger,
        jobs: Jobs,
        exports: Exports,
        resources: Resources,
        on_finished: Callable[[], None],
        on_evicted: Evict,
    ) -> None:
        self._exports, self._on_evicted = exports, on_evicted
        self._ledger, self._jobs, self._resources, self._on_finished = ledger, jobs, resources, on_finished
        self._task: asyncio.Task[None] | None = None
        self._claim: Claim | None = None
        self.queued_claim: Claim | None = None  # The same, from before the run is ready to use the devices.
        self._worker: Process | None = None
        self._fenced_step = 0
        self._stopping, self._editing = asyncio.Lock(), asyncio.Lock()
        self._out_of_time = asyncio.Event()
        self.windows = Windows(ledger, jobs, resources, self.editing_journal)

    @property
    def is_held(self) -> bool:
        return self._ledger.run.state == run_pb2.RUN_STATE_PAUSED and self._worker is not None

    @property
    def first_free_step(self) -> int:
        """The earliest step at which a change can take effect. The worker may since have gone further."""
        return max(self._fenced_step, self._ledger.record.furthest_step)

    async def resume(self, record: OperationRecord) -> None:
        async with self._stopping:  # A pause of a held run may be in progress.
            require_state(self._ledger.run, "resume")
            with self._ledger.change():
                self._ledger.record.ticket = time.time_ns()
                self._ledger.run.queue_time.FromNanoseconds(self._ledger.record.ticket)
                self.start()
                self._ledger.settle(record)

    def start(self, *, goes_first: bool = False) -> None:
        if self._worker and self.is_held:
            self._worker.send(Command(release=True))
            self._ledger.enter(run_pb2.RUN_STATE_RUNNING)
            return
        self.kill()  # A held worker that has just died may not be cleaned up yet.
        self._ledger.run.device = ""
        self._ledger.enter(run_pb2.RUN_STATE_QUEUED)
        self._task = asyncio.create_task(self._run_to_end(self._task, goes_first))

    def kill(self) -> None:
        """Cancels the training task, which then changes no more state. `wait` returns once its process has exited."""
        if self._task and not self._task.cancelling():
            self._task.cancel()
            self.windows.stop()

    async def wait(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def shut_down(self, deadline_seconds: float) -> None:
        """Saves the last whole step, without waiting for the one under way. The trackers get the time that is left."""
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline_seconds):
                if self._worker and self._ledger.run.state == run_pb2.RUN_STATE_RUNNING:
                    await self._worker.ask(Command(abandon=True))
                await self._stop()
        self._out_of_time.set()
        await self._stop()

    async def save_before_kill(self) -> None:
        """Saves the last whole step, and leaves the worker unusable. Gives up on a frozen worker or a full disk."""
        run, worker = self._ledger.run, self._worker
        if not worker or run.state != run_pb2.RUN_STATE_RUNNING:
            return
        disk_is_full = self._ledger.until(lambda: run.HasField("waiting_for"))
        await first_of(_until_frozen(worker), worker.ask(Command(abandon=True)), disk_is_full)

    async def pause(self, hold: bool) -> None:
        """If the checkpoint cannot be written, this raises and the run keeps training."""
        ledger = self._ledger
        async with self._stopping:
            saved = await self._save_and_hold()
            if not (hold and (saved or self.is_held) and self._worker):
                await self._stop()
            require_state(ledger.run, "pause")  # The run may have ended meanwhile.
            with ledger.change():
                if ledger.run.state != run_pb2.RUN_STATE_PAUSED:
                    ledger.enter(run_pb2.RUN_STATE_PAUSED)
                if hold and not self.is_held:
                    ledger.emit(Event(notice="No model was loaded, so the device is not held."))

    async def give_up(self, claim: Claim, why: str) -> bool:
        """Saves the run and frees the claim's devices. The run is queued again, unless it has used up its time.

        Returns False if the run had left them already. If it cannot be saved, this raises and the run keeps training.
        """
        ledger = self._ledger
        async with self._stopping:
            if claim is self._claim:
                await self._save_and_hold()
            if claim is not self._claim or ledger.run.state in ENDED:
                return False
            await self._stop()
            is_active = ledger.run.state in ACTIVE
            if is_active and (problem := time_limit_problem(claim.tenant, ledger.run)):
                ledger.enter(run_pb2.RUN_STATE_FAILED, [problem])
                return True
            then = "resumes by itself when it gets a device" if is_active else "no longer holds its device"
            ledger.emit(Event(notice=f"{why} The run {then}."))
            if is_active:
                self.start()
            return True

    async def ask(self, command: Command) -> Report | None:
        """Has the worker carry out a command, once there is one. None if the run is neither active nor held."""
        run = self._ledger.run
        while True:
            await self._ledger.until(
                lambda: run.state not in ACTIVE or (run.state == run_pb2.RUN_STATE_RUNNING and self._worker)
            )
            if not (worker := self._worker) or run.state in ENDED:
                return None
            if answer := _checked(await worker.ask(command)):
                return answer
            if worker.failed:  # This command may be the cause, so the next worker does not get it.
                raise refusal("WORKER_DIED", "The worker failed before it answered.", "The run's log says why.")

    @asynccontextmanager
    async def editing_journal(self) -> AsyncIterator[int]:
        """Yields the first step at which a change can still take effect. The block must not await."""
        async with self._editing:
            try:
                worker = None
                while self._worker and self._worker is not worker:
                    worker = self._worker
                    if answer := await worker.ask(Command(fence=True)):
                        self._fenced_step = answer.fenced_step
                yield self.first_free_step
            finally:
                if self._worker:
                    await self._ledger.stored()  # No change may take effect before it would survive a crash.
                if self._worker:
                    self._worker.send(Command(journal=self._ledger.journal))

    async def run_beside(self, task: Job) -> Result:
        """Runs a job on a spare device; else beside the worker, if there is room; else in the worker's place."""
        if (result := await self._run_without_stopping(task)) is not None:
            return result
        with self._resources.host.devices.use(self._new_claim()) as claim:
            while not claim.device:
                await self._lend_to(claim)
                # A run that pre-empts another gets its device ahead of this job, and may then wait for the job.
                await first_of(claim.granted.wait(), self._ledger.until(lambda: self._claim and self._claim.device))
            return await self._jobs.run(task, claim.devices)

    async def _run_without_stopping(self, task: Job) -> Result | None:
        """Returns None if no device is spare, and the run's own have no room."""
        pool, run = self._resources.host.devices, self._ledger.run

        async def on(devices: list[str], reserved_bytes: int = 0) -> Result:
            job = Job(reserved_bytes=reserved_bytes)
            job.MergeFrom(task)
            return await self._jobs.run(job, devices)

        if run.spec.device == "cpu":
            return await on(["cpu"])
        with pool.use(self._new_claim()) as spare:
            if spare.device:
                return await on(spare.devices)
        if self._claim and self._claim.device and task.HasField("encode"):
            peak = max(peak_of(run.estimate), run.last_step.memory_peak_bytes)
            with pool.use(self._claim) as own:
                try:
                    return await on(own.devices, int(peak / COMFORTABLE_SHARE))
                except ProblemError as error:
                    if error.problems[0].code not in ("NO_ROOM", "OUT_OF_MEMORY"):
                        raise
        return None

    async def _lend_to(self, claim: Claim) -> None:
        run = self._ledger.run
        async with self._stopping:
            if not claim.device and self._claim and self._claim.device:
                self._ledger.emit(Event(notice=f"Lending {self._claim.device} to another job of this run."))
                claim.goes_first, claim.processes = True, run.spec.processes  # Keep all the run's devices.
                await self._save_and_hold()
                await self._stop()
                if run.state in ACTIVE:
                    self.start(goes_first=True)

    async def _save_and_hold(self) -> bool:
        running = self._ledger.run.state == run_pb2.RUN_STATE_RUNNING
        return bool(self._worker and running and _checked(await self._worker.ask(Command(hold=True))))

    async def _stop(self) -> None:
        self.kill()
        await self.wait()

    def _new_claim(self) -> Claim:
        run = self._ledger.run
        return Claim(run.spec.device, self._resources.tenant, run, self._ledger.record.ticket)

    async def _run_to_end(self, earlier: asyncio.Task[None] | None, goes_first: bool) -> None:
        ledger = self._ledger
        if earlier and not earlier.done():
            await asyncio.wait([earlier])
        try:
            await self._queue_and_train(goes_first)
            missed = list(missed_gates(ledger.run.outcome, ledger.run.spec))
            await self._exports.export(ledger.run.outcome.step, ExportSpec() if missed else ledger.run.spec.export)
        except ProblemError as error:
            if ledger.run.state == run_pb2.RUN_STATE_PAUSED:
                cause, fix = error.problems[0], "The paused run no longer holds its device."
                ledger.emit(Event(warning=Problem(code=cause.code, reason=cause.reason, fix=fix)))
            else:
                ledger.enter(run_pb2.RUN_STATE_FAILED, error.problems)
        except Exception as error:
            log.exception("Run %s failed in the daemon", ledger.run.id)
            ledger.enter(run_pb2.RUN_STATE_FAILED, [problem_from(error, "INTERNAL", "The daemon failed")])
        else:
            with ledger.change():
                self._on_finished()
                ledger.enter(run_pb2.RUN_STATE_FAILED if missed else run_pb2.RUN_STATE_SUCCEEDED, missed)

    async def _queue_and_train(self, goes_first: bool) -> None:
        ledger = self._ledger
        async with AsyncExitStack() as after_release:
            try:
                async with self._queued(goes_first) as claim:
                    self._claim = claim
                    await claim.granted.wait()
                    trackers = tracking(ledger, self._jobs, self._resources, self._out_of_time)
                    await after_release.enter_async_context(trackers)
                    await self._train_with_retries(claim.devices)
            finally:
                self._claim = None
                ledger.free_devices()
                await self.windows.space.remove_copies()

    @asynccontextmanager
    async def _queued(self, goes_first: bool) -> AsyncIterator[Claim]:
        """A run whose model must be downloaded or hashed lets other runs use the devices, but keeps its place."""
        pool, run = self._resources.host.devices, self._ledger.run
        has_pinned = self._resources.tenant.is_removed  # Such a run only waits, and may read no model meanwhile.
        # Download first: in the Hub's cache alone, another variant of the weights could be mistaken for the wanted one.
        if run.estimate.download_bytes and not (has_pinned or self._ledger.record.recipe.model.files):
            has_pinned = await self._jobs.pin_model_or_wait()
        while True:
            claim = replace(
                self._new_claim(),
                processes=run.spec.processes,
                evict=self._on_evicted,
                goes_first=goes_first,
                is_ready=False,
            )
            self.queued_claim = claim
            with pool.use(claim):
                # Awaited even after pinning, so that the runs that waited for one download all queue before any starts.
                if await self._jobs.is_quick_to_pin() or has_pinned:
                    pool.make_ready(claim)
                    yield claim
                    return
            has_pinned = await self._jobs.pin_model_or_wait()

    async def _train_with_retries(self, devices: list[str]) -> None:
        ledger, retries, cause = self._ledger, Retries(self._ledger), ""
        while True:
            furthest, changes = ledger.record.furthest_step, len(ledger.journal.changes)
            try:
                return await self._attempt(devices, cause)
            except ProblemError as error:
                if ledger.run.state == run_pb2.RUN_STATE_PAUSED:
                    raise
                has_recovered = any(each.HasField("relief") for each in ledger.journal.changes[changes:])
                if ledger.record.furthest_step > furthest or has_recovered:
                    retries.made_progress()
                cause = error.problems[0].code
                if cause == "OUT_OF_MEMORY" and has_recovered and ledger.run.spec.sharding == "always":
                    error.retryable = True  # A sharded step is redone by a restart, with the smaller microbatches.
                await retries.back_off_or_raise(error)

    async def _attempt(self, devices: list[str], last_failure: str) -> None:
        ledger, run, device = self._ledger, self._ledger.run, devices[0]
        handshake, machine = self._resources.handshake, await self._resources.host.machine()
        require_devices_allowed(self._resources.tenant, run.spec)  # The limit may have been lowered since.
        if problems := process_problems(run.spec, machine):  # The daemon was restarted with fewer devices.
            problems[0].fix = "Restart the daemon with enough devices and resume, or use `tunerd start --from`."
            raise ProblemError(problems)
        run.attempt, run.device = run.attempt + 1, ",".join(devices)
        run.device_name = next(each.name for each in machine.devices if each.id == device)
        run.versions.update({"tunerd": VERSION, **machine.libraries})
        self.windows.forget()
        ledger.enter(run_pb2.RUN_STATE_PREPARING)
        if await handshake.needs_probe(run.spec, device):
            ledger.emit(Event(progress=Progress(phase="probe", total=1)))
            await handshake.probe(run.spec, device, ledger.folder.log)
            ledger.emit(Event(progress=Progress(phase="probe", done=1, total=1)))
        await self._jobs.pin_model()
        await self._jobs.scan_first_datasets()
        verify = last_failure == "CACHE_DAMAGED"
        wanted = Encode(from_step=run.step, prompts=prompts_of(ledger.record.recipe), verify=verify)
        has_begun = ledger.record.furthest_step > ledger.record.recipe.first_step  # Only such a run keeps the device.
        encoders = ["cpu"] * min(run.spec.processes, MAX_CPU_SHARES) if device == "cpu" else devices
        async with self.windows.room_for_all(ledger.recipe(), run.step):
            await self._jobs.run(Job(encode=wanted), encoders, waits_for=["SOURCE_CHANGED"] if has_begun else [])
        async with self.windows.kept_ahead(partial(self._encode_window, encoders), self._fail_worker, verify=verify):
            await self._train_in_turns(devices, last_failure)

    def _fail_worker(self, error: Exception) -> None:
        if self._worker:
            self._worker.fail(error)

    async def _encode_window(self, devices: list[str], task: Job) -> None:
        """While the run trains, if some device has room. Otherwise on the run's devices, once it has to wait anyway."""
        if self.windows.on_devices.locked() or not self.windows.must_wait:
            if await self._run_without_stopping(task) is not None:
                return
            await self.windows.ask_to_hand_over()
            await self._ledger.until(lambda: self.windows.must_wait)
            self._ledger.emit(Event(notice="Training gives its devices to the encoding of the next window of samples."))
        async with self.windows.on_devices:
            await self._jobs.run(task, devices)

    async def _train_in_turns(self, devices: list[str], last_failure: str) -> None:
        ledger = self._ledger
        while True:
            await self.windows.until_encoded()
            async with self.windows.on_devices:
                if not (await self._train(devices, last_failure)).has_handed_over:
                    return
                ledger.enter(run_pb2.RUN_STATE_PREPARING)

    async def _train(self, devices: list[str], last_failure: str) -> Result:
        ledger, run, device = self._ledger, self._ledger.run, devices[0]
        async with start_workers(self._resources, ledger, devices) as workers:
            await ledger.stored()
            # Redo a validation that a stop interrupted, but not one that may have killed the last worker.
            train = Train(validate_if_due=not last_failure and run.last_validation.step < run.step)
            self._worker, emit = workers.main, partial(emit_with_baseline, ledger, self._resources.store)
            try:
                return await workers.train(self._jobs.complete(Job(train=train, device=device)), emit)
            finally:
                self._worker, self._fenced_step = None, 0


async def _until_frozen(worker: Process) -> None:
    """A worker answers a fence from a separate thread, however long its step or its checkpoint takes."""
    with suppress(TimeoutError):
        while True:
            await asyncio.wait_for(worker.ask(Command(fence=True)), FROZEN_SECONDS)
            await asyncio.sleep(PING_SECONDS)


def _checked(answer: Report | None) -> Report | None:
    if answer and answer.event.HasField("warning"):
        raise ProblemError([answer.event.warning])
    return answer
