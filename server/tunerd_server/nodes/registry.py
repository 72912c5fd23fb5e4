"""Node 0's connections to the other nodes. Each connection carries one job, and closing it ends that job."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from google.protobuf.message import DecodeError

from tunerd_proto.internal import Hello, Job, Report
from tunerd_proto.v1 import Event, Problem
from tunerd_proto.version import VERSION
from tunerd_server.jobs.framing import frame, receive_frame
from tunerd_server.jobs.network import keep_alive, listening_host
from tunerd_server.nodes.cluster import Cluster
from tunerd_server.nodes.secret import new_challenge, proof, read_node_secret
from tunerd_trainer.problems import ProblemError, refusal

log = logging.getLogger(__name__)

CONNECT_SECONDS = 3  # A node that is up connects and sends its Hello well within this time.
MAX_HELLO_BYTES = 1000


@dataclass(frozen=True)
class Node:
    rank: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def is_connected(self) -> bool:
        return not (self.reader.at_eof() or self.writer.is_closing())

    async def train(self, job: Job, on_event: Callable[[Event], None], on_leaving: Callable[[], None]) -> NoReturn:
        """Only node 0 can say that training has succeeded, so this ends in a failure or is cancelled."""
        self.writer.write(frame(job))
        while (data := await receive_frame(self.reader)) is not None:
            if (report := Report.FromString(data)).HasField("result"):
                for problem in report.result.problems:
                    problem.reason = f"On node {self.rank}: {problem.reason}"
                raise ProblemError(report.result.problems)
            if report.event.WhichOneof("kind") in ("warning", "memory_relief"):  # A node sends no other events.
                on_event(report.event)
            elif not report.HasField("event"):
                on_leaving()
        raise refusal("WORKER_DIED", f"Node {self.rank} was lost.", "See that node's log.")


class NodeRegistry:
    def __init__(self, cluster: Cluster, secret_file: Path) -> None:
        self._cluster, self._secret_file, self._secret = cluster, secret_file, b""
        self._idle: dict[int, Node] = {}
        self._refusals: dict[int, str] = {}
        self._joined = asyncio.Condition()
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        if (cluster := self._cluster).nodes < 2:
            yield
            return
        self._secret = read_node_secret(self._secret_file)
        try:
            server = await asyncio.start_server(self._greet, listening_host(cluster.address), cluster.port)
        except OSError as error:
            reason = f"Node 0 cannot listen for the other nodes on port {cluster.port}: {error.strerror}."
            raise refusal("BAD_CLUSTER", reason, "Set another PET_MASTER_PORT on every node.") from error
        try:
            yield
        finally:
            server.close()
            for node in self._idle.values():
                node.writer.close()

    @asynccontextmanager
    async def take(self, count: int, on_event: Callable[[Event], None]) -> AsyncIterator[list[Node]]:
        """Yields nodes 1 to `count` once all are connected. Only one run at a time can use other nodes."""
        if not count:
            yield []
            return
        async with self._turn:
            reported = None
            while absent := await self._absent(count):
                fix = " ".join(self._refusals[rank] for rank in absent if rank in self._refusals)
                reason = f"These nodes are not connected: {', '.join(map(str, absent))}."
                problem = Problem(code="NODES_ABSENT", reason=reason, fix=fix or "Start them; the run then continues.")
                if problem != reported:
                    on_event(Event(waiting_for=(reported := problem)))
            nodes = [self._idle.pop(rank) for rank in range(1, count + 1)]
            try:
                if reported:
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
            return [rank for rank in range(1, count + 1) if not (rank in self._idle and self._idle[rank].is_connected)]

        with suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_SECONDS), self._joined:
                await self._joined.wait_for(lambda: not absent())
        return absent()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Until a caller has proved the secret, it is sent only random bytes, and nothing that it says is believed."""
        hello, challenge = Hello(), new_challenge()
        writer.write(challenge)
        with suppress(TimeoutError, DecodeError):
            async with asyncio.timeout(CONNECT_SECONDS):
                hello = Hello.FromString(await receive_frame(reader, MAX_HELLO_BYTES) or b"")
        rank, challenges = hello.node_rank, challenge + hello.challenge
        is_taken = rank in self._idle and self._idle[rank].is_connected
        if is_taken or not 0 < rank < self._cluster.nodes:
            writer.close()
        elif not hmac.compare_digest(hello.proof, proof(self._secret, rank, challenges)):
            fix = f"Node {rank} did not prove the secret. It needs tunerd {VERSION}, and node 0's {self._secret_file}."
            if self._refusals.get(rank) != fix:
                log.warning("%s It called from %s.", fix, (writer.get_extra_info("peername") or "?")[0])
            self._refusals[rank] = fix
            writer.close()
        elif hello.version != VERSION:
            self._refusals[rank] = f"Node {rank} has tunerd {hello.version}; install {VERSION} there."
            writer.close()
        else:
            keep_alive(writer)
            writer.write(proof(self._secret, 0, challenges))
            self._refusals.pop(rank, None)
            self._idle[rank] = Node(rank, reader, writer)
            log.info("Node %d is ready.", rank)
            async with self._joined:
                self._joined.notify_all()
