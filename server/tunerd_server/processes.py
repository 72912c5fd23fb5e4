"""The daemon's side of its job processes."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tunerd_proto.internal.job_pb2 import Command, Job, Report, Result
from tunerd_proto.v1.run_pb2 import Event
from tunerd_server.framing import frame, receive_frame
from tunerd_trainer.problems import ProblemError, refusal


class Process:
    """One job. Send it the `Job` first."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, lifeline: socket.socket) -> None:
        self._reader, self._writer, self._lifeline = reader, writer, lifeline
        self._tags = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Report | None]] = {}
        self._exit_code = b""
        self._ended = self.failed = False

    def send(self, message: Job | Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def ask(self, command: Command) -> Report | None:
        """None if the process ends before it answers."""
        if self._ended:
            return None
        command.tag = next(self._tags)
        self._answers[command.tag] = asyncio.get_running_loop().create_future()
        self.send(command)
        return await self._answers[command.tag]

    async def result(self, on_event: Callable[[Event], None]) -> Result:
        """Relays reports until the job ends. Raises `ProblemError` if it failed or died."""
        while (data := await receive_frame(self._reader)) is not None:
            report = Report.FromString(data)
            if report.HasField("result"):
                if not report.result.problems:
                    return report.result
                self.failed = True
                raise ProblemError(report.result.problems, transient=report.result.transient)
            if report.HasField("event"):
                on_event(report.event)
            if (answer := self._answers.pop(report.tag, None)) and not answer.done():
                answer.set_result(report)
            await asyncio.sleep(0)  # Buffered reports would otherwise keep RPCs waiting.
        self.failed = True
        await self._wait()
        raise _death(int(self._exit_code) if self._exit_code else None)

    async def end(self) -> None:
        """Kills the process if need be. When this returns, its device is free."""
        self._writer.close()
        try:
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            await self._wait()
        finally:
            self._lifeline.close()
            self._ended = True
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_result(None)

    async def _wait(self) -> None:
        with suppress(ConnectionError):
            while data := await asyncio.get_running_loop().sock_recv(self._lifeline, 16):
                self._exit_code += data


class Launcher:
    """Starts jobs through the zygote, and the zygote again if it has died."""

    def __init__(self) -> None:
        self._start_zygote()

    @asynccontextmanager
    async def launch(self, log: Path | None) -> AsyncIterator[Process]:
        """What the job prints is appended to `log`, or goes to the daemon's standard error."""
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        lifeline.setblocking(False)
        with their_channel, their_lifeline, log.open("ab") if log else os.fdopen(os.dup(2), "wb") as output:
            descriptors = [their_channel.fileno(), output.fileno(), their_lifeline.fileno()]
            try:
                socket.send_fds(self._requests, [b"j"], descriptors)
            except ConnectionError:
                self.close()
                self._start_zygote()
                socket.send_fds(self._requests, [b"j"], descriptors)
        process = Process(*await asyncio.open_connection(sock=channel), lifeline)
        try:
            yield process
        finally:
            await process.end()

    def close(self) -> None:
        self._requests.close()
        self._zygote.kill()
        self._zygote.wait()

    def _start_zygote(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            # Its own session: a Ctrl-C is for the daemon, which saves the runs first.
            command = [sys.executable, "-P", "-m", "tunerd_server.worker.zygote"]
            self._zygote = subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, start_new_session=True)


def _death(exit_code: int | None) -> ProblemError:
    if exit_code is None:
        how = "was lost with its parent"
    elif exit_code < 0:
        how = f"was ended by {signal.Signals(-exit_code).name}"
    else:
        how = f"exited with code {exit_code}"
    fix = (
        "If nobody killed it, the machine may be out of memory."
        if exit_code == -signal.SIGKILL
        else "See the run's log."
    )
    return refusal("WORKER_DIED", f"The worker {how}.", fix, transient=True)
