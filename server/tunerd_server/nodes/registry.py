"""Node 0's side. An idle node keeps a connection open; it carries one job, and closing it ends that job."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from google.protobuf.message import DecodeError

from tunerd_proto.internal import Hello, Job, Report
from tunerd_proto.v1 import Event, Problem
from tunerd_proto.version import VERSION
from tunerd_server.jobs.framing import frame, receive_frame
from tunerd_server.jobs.network import keep_alive, listening_host
from tunerd_server.nodes.cluster import Cluster
from tunerd_trainer.problems import ProblemError, refusal

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 3  # A node that is up connects, and speaks, well within this.
MAX_HELLO = 1000


@dataclass(frozen=True)
class Node:
    rank: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def is_there(self) -> bool:
        return not (self.reader.at_eof() or self.writer.is_closing())

    async def train(self, job: Job, on_event: Callable[[Event], None], on_leaving: Callable[[], None]) -> NoReturn:
        """Only node 0 can say that training has succeeded, so this ends in a failure or is cancelled."""
        self.writer.write(frame(job))
        while (data := await receive_frame(self.reader)) is not None:
            if (report := Report.FromString(data)).HasField("result"):
                for problem in report.result.problems:
                    problem.reason = f"On node {self.rank}: {problem.reason}"
                raise ProblemError(report.result.problems)
            if report.event.WhichOneof("kind") in ("warning", "memory_relief"):  # All that it has cause to say.
                on_event(report.event)
            elif not report.HasField("event"):
                on_leaving()
        raise refusal("WORKER_DIED", f"Node {self.rank} was lost.", "See its log.")


class NodeRegistry:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._idle: dict[int, Node] = {}
        self._faults: dict[int, str] = {}
        self._joined = asyncio.Condition()
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        if (cluster := self._cluster).nodes < 2:
            yield
            return
        try:
            server = await asyncio.start_server(self._greet, listening_host(cluster.address), cluster.port)
        except OSError as error:
            reason = f"The other nodes cannot be listened for on port {cluster.port}: {error.strerror}."
            raise refusal("BAD_CLUSTER", reason, "Set another PET_MASTER_PORT on every node.") from error
        try:
            yield
        finally:
            server.close()
            for node in self._idle.values():
                node.writer.close()

    @asynccontextmanager
    async def take(self, count: int, on_event: Callable[[Event], None]) -> AsyncIterator[list[Node]]:
        """Nodes 1 to `count`, once they are all there. One run at a time has any."""
        if not count:
            yield []
            return
        async with self._turn:
            said = None
            while absent := await self._absent(count):
                fix = " ".join(self._faults[rank] for rank in absent if rank in self._faults)
                reason = f"These nodes are not connected: {', '.join(map(str, absent))}."
                problem = Problem(code="NODES_ABSENT", reason=reason, fix=fix or "Start them, and the run goes on.")
                if problem != said:
                    on_event(Event(waiting_for=(said := problem)))
            nodes = [self._idle.pop(rank) for rank in range(1, count + 1)]
            try:
                if said:
                    on_event(Event(waiting_for=Problem()))
                yield nodes
            finally:
                for node in nodes:
                    node.writer.close()

    async def dismiss(self, exit_code: int) -> None:
        await self._absent(self._cluster.nodes - 1)
        for node in self._idle.values():
            node.writer.write(frame(Job(leave=exit_code)))

    async def _absent(self, count: int) -> list[int]:
        def absent() -> list[int]:
            return [rank for rank in range(1, count + 1) if not (rank in self._idle and self._idle[rank].is_there)]

        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS), self._joined:
                await self._joined.wait_for(lambda: not absent())
        return absent()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        hello = Hello()
        with suppress(TimeoutError, DecodeError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                hello = Hello.FromString(await receive_frame(reader, MAX_HELLO) or b"")
        rank = hello.node_rank
        is_taken = rank in self._idle and self._idle[rank].is_there
        if is_taken or not 0 < rank < self._cluster.nodes:
            writer.close()
        elif hello.version != VERSION:
            self._faults[rank] = f"Node {rank} has tunerd {hello.version}; give it {VERSION}."
            writer.close()
        else:
            keep_alive(writer)
            self._faults.pop(rank, None)
            self._idle[rank] = Node(rank, reader, writer)
            log.info("Node %d is ready.", rank)
            async with self._joined:
                self._joined.notify_all()
