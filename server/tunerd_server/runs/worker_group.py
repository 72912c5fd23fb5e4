"""The processes of one training attempt, on this machine and on the other nodes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

from tunerd_proto.internal import Command, Job, Launch, Result, TenantAccounts
from tunerd_proto.v1 import Event
from tunerd_server.jobs.launcher import Process
from tunerd_server.jobs.network import LOOPBACK, listener, own_address
from tunerd_server.nodes.registry import Node
from tunerd_server.runs.ledger import Ledger
from tunerd_server.runs.resources import Resources
from tunerd_trainer.hardware.topology import local_processes


@dataclass(frozen=True)
class WorkerGroup:
    main: Process  # Its socket reaches rank 0, which takes the commands.
    nodes: Sequence[Node]
    launch: Launch | None

    async def train(self, job: Job, on_event: Callable[[Event], None]) -> Result:
        """Sends the job before it first awaits, so that no command can come ahead of it."""

        owner = asyncio.current_task()

        def relay(event: Event) -> None:
            if not (owner and owner.cancelling()):  # A cancellation takes a moment to reach the nodes' tasks.
                on_event(event)

        async def train_on(node: Node) -> None:
            try:
                await node.train(_job_for(node, job), relay, partial(self.main.send, Command(checkpoint=True)))
            except Exception as error:
                self.main.fail(error)

        job.MergeFrom(Job(launch=self.launch))
        self.main.send(job)
        others = [asyncio.create_task(train_on(node)) for node in self.nodes]
        try:
            return await self.main.result(on_event)
        finally:
            for task in others:
                task.cancel()


@asynccontextmanager
async def start_workers(resources: Resources, ledger: Ledger, devices: Sequence[str]) -> AsyncIterator[WorkerGroup]:
    spec, launch = ledger.run.spec, None
    local = local_processes(spec, await resources.host.machine())
    async with resources.host.node_registry.take(spec.processes // local - 1, ledger.emit) as nodes:
        if spec.processes > 1:
            address = own_address(nodes[0].writer) if nodes else LOOPBACK
            launch = Launch(address=address, own_address=address, nodes=1 + len(nodes))
            launch.devices.extend(["cpu"] * local if spec.device == "cpu" else devices)
            launch.timeout_seconds = resources.host.launcher.stall_seconds
            with listener(launch.address) as free:
                launch.port = free.getsockname()[1]
        async with resources.host.launcher.launch(ledger.folder.log) as main:
            yield WorkerGroup(main, nodes, launch)


def _job_for(node: Node, job: Job) -> Job:
    theirs = deepcopy(job)
    theirs.launch.node_rank = node.rank
    if job.HasField("accounts"):  # Only rank 0 reaches the Hub or S3, and only node 0 has the files.
        theirs.accounts.CopyFrom(TenantAccounts(hub_cache=job.accounts.hub_cache))
    if job.recipe.spec.device == "cuda":  # No other run uses that node.
        theirs.launch.devices[:] = [f"cuda:{index}" for index in range(len(job.launch.devices))]
    return theirs
