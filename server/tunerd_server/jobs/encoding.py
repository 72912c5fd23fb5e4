"""Runs an encode job as one process on each of several devices. They share nothing but the cache."""

import asyncio
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

from tunerd_proto.internal import Job, Result
from tunerd_proto.v1 import Event
from tunerd_server.jobs.launcher import Launcher
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.shares import TotalProgress

# An encode job takes half of the CPU's threads, however many such jobs there are, since the count affects its bits.
MAX_CPU_SHARES = 2


async def encode_in_shares(
    launcher: Launcher, job: Job, devices: Sequence[str], log: Path, on_event: Callable[[Event], None]
) -> Result:
    """The first process to fail ends the others. When this returns or raises, all the devices are free."""
    owner = asyncio.current_task()

    def emit(event: Event) -> None:
        if not (owner and owner.cancelling()):  # A cancellation takes a moment to reach the shares' tasks.
            on_event(event)

    progress = TotalProgress(len(devices), Reporter(lambda report: emit(report.event)))

    def relay(share: int, event: Event) -> None:
        if event.HasField("progress"):
            progress.update(share, event.progress)
        else:
            emit(event)

    async def encode(share: int) -> None:
        own = deepcopy(job)
        own.device, own.encode.share, own.encode.shares = devices[share], share, len(devices)
        await launcher.run(own, log, partial(relay, share))
        progress.finish(share)

    tasks = [asyncio.create_task(encode(share)) for share in range(len(devices))]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in ended:
            task.result()
        return Result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
