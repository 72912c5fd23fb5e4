"""Feeds a run's events to its trackers. They run in a separate process, so they cannot affect training."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tunerd_proto.internal import Command, Job
from tunerd_proto.v1 import Event, Problem, Run, WatchRunResponse
from tunerd_server.jobs.launcher import Process, first_of
from tunerd_server.runs.jobs import Jobs
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_trainer.problems import ProblemError

EVENTS_PER_PAGE, POLL_SECONDS = 200, 0.5
# How long the trackers may take to catch up: when training ends, and when it is paused or cancelled.
CLOSING_SECONDS, STOPPING_SECONDS = 60, 10


@asynccontextmanager
async def tracking(ledger: Ledger, jobs: Jobs, resources: Resources, out_of_time: asyncio.Event) -> AsyncIterator[None]:
    """However the block ends, gives the trackers time to catch up, until `out_of_time` is set.

    If killed, they would lose what they have buffered, and a resume would send them a half-logged batch again.
    """
    if not ledger.run.spec.tracking.trackers:
        yield
        return
    ending = asyncio.Event()

    async def feed(process: Process) -> None:
        record = ledger.record
        while True:
            is_last = ending.is_set()
            if events := resources.store.events(ledger.run.id, record.tracked_sequence, EVENTS_PER_PAGE):
                if await process.ask(Command(events=WatchRunResponse(events=events))):
                    with ledger.change(durable=False):
                        record.tracked_sequence = events[-1].sequence
            elif is_last:
                process.send(Command(events=WatchRunResponse()))
                await asyncio.Event().wait()
            if len(events) < EVENTS_PER_PAGE:
                await first_of(asyncio.sleep(POLL_SECONDS), ending.wait())

    async def track() -> None:
        try:
            async with resources.host.launcher.launch(ledger.folder.log) as process:
                process.send(jobs.complete(Job(track=Run(id=ledger.run.id, create_time=ledger.run.create_time))))
                await first_of(process.result(ledger.emit), feed(process))
        except ProblemError as error:
            _warn(ledger, error.problems[0].reason)

    async def finishes_within(seconds: float) -> bool:
        ending.set()
        return bool((await asyncio.wait([task], timeout=seconds))[0])

    task = asyncio.create_task(first_of(track(), out_of_time.wait()))
    try:
        try:
            yield
        except Exception:
            await finishes_within(CLOSING_SECONDS)
            raise
        if not await finishes_within(CLOSING_SECONDS):
            _warn(ledger, f"They were still logging {CLOSING_SECONDS} s after training ended.")
    except asyncio.CancelledError:
        await finishes_within(STOPPING_SECONDS)
        raise
    finally:
        task.cancel()
        await asyncio.wait([task])


def _warn(ledger: Ledger, cause: str) -> None:
    reason = f"The trackers were stopped: {cause}"
    ledger.emit(Event(warning=Problem(code="TRACKER_FAILED", reason=reason, fix="The run is not affected.")))
