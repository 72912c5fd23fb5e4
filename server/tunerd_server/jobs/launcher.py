"""The daemon's side of its job processes."""

import asyncio
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tunerd_proto.internal import Command, Job, Report, Result
from tunerd_proto.v1 import Event, Problem
from tunerd_server.jobs.framing import frame, receive_frame
from tunerd_trainer.problems import ProblemError

Value = TypeVar("Value")

EVENT_LINE = re.compile(r"\d{4}-\d\d-\d\dT[\d:]{8}Z ")
MAX_STACK = 8000
STACK_SECONDS = 0.5
START_SECONDS = 300  # Before its first report, a job may be waiting for the zygote's imports.


class Output:
    """The text that a job has printed to its run's log."""

    def __init__(self, log: Path | None) -> None:
        self._log, self._start = log, log.stat().st_size if log and log.exists() else 0

    def tail(self) -> str:
        """Leaves out the event lines, which the daemon writes to the same file."""
        if not self._log:
            return ""
        with self._log.open("rb") as log:
            log.seek(max(self._start, log.seek(0, os.SEEK_END) - 2**16))
            lines = log.read().decode(errors="replace").splitlines()
        return "\n".join(line[:200] for line in lines if not EVENT_LINE.match(line))[-MAX_STACK:]


class Process:
    """One job. Send it the `Job` first."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        lifeline: socket.socket,
        output: Output,
        stall_seconds: float,
    ) -> None:
        self._reader, self._writer, self._lifeline = reader, writer, lifeline
        self._output, self._stall_seconds = output, stall_seconds
        self._tags = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Report | None]] = {}
        self._exit_code = b""
        self._ended = self.failed = False

    def send(self, message: Job | Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def ask(self, command: Command) -> Report | None:
        """Returns None if the process ends before it answers."""
        if self._ended:
            return None
        command.tag = next(self._tags)
        self._answers[command.tag] = asyncio.get_running_loop().create_future()
        self.send(command)
        return await self._answers[command.tag]

    async def result(self, on_event: Callable[[Event], None]) -> Result:
        """Relays reports until the job ends. Raises `ProblemError` if it failed, died or fell silent."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(max(self._stall_seconds, START_SECONDS)) as silence:
                while (data := await receive_frame(self._reader)) is not None:
                    report = Report.FromString(data)
                    if report.HasField("result"):
                        if report.result.problems:
                            raise ProblemError(report.result.problems)
                        return report.result
                    if not report.HasField("fenced_step"):  # A separate thread answers fences, even in a hung job.
                        silence.reschedule(loop.time() + self._stall_seconds)
                    self._relay(report, on_event)
                    await asyncio.sleep(0)  # Buffered reports would otherwise keep RPCs waiting.
            await self._wait()
            problem = death(int(self._exit_code) if self._exit_code else None)
        except ProblemError:
            self.failed = True
            raise
        except TimeoutError:
            with suppress(OSError):
                self._lifeline.send(b"?")
            await asyncio.sleep(STACK_SECONDS)
            reason = f"The worker was silent for {self._stall_seconds:g} s."
            fix = "If the worker is only slow, raise the daemon's --stall-timeout."
            problem = Problem(code="WORKER_HUNG", reason=reason, fix=fix)
        problem.stack, self.failed = self._output.tail(), True
        raise ProblemError([problem])

    def fail(self, error: Exception) -> None:
        """Makes `result` raise `error`, for a failure in another part of the job, such as another node."""
        self._reader.set_exception(error)

    def _relay(self, report: Report, on_event: Callable[[Event], None]) -> None:
        if report.HasField("event"):
            on_event(report.event)
        if (answer := self._answers.pop(report.tag, None)) and not answer.done():
            answer.set_result(report)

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
    """Starts jobs through the zygote, and restarts the zygote if it has died."""

    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self._start_zygote()

    @asynccontextmanager
    async def launch(self, log: Path | None) -> AsyncIterator[Process]:
        """The job's output is appended to `log`, or goes to the daemon's standard error."""
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        lifeline.setblocking(False)
        printed = Output(log)
        with their_channel, their_lifeline, log.open("ab") if log else os.fdopen(os.dup(2), "wb") as output:
            descriptors = [their_channel.fileno(), output.fileno(), their_lifeline.fileno()]
            try:
                socket.send_fds(self._requests, [b"j"], descriptors)
            except ConnectionError:
                self.close()
                self._start_zygote()
                socket.send_fds(self._requests, [b"j"], descriptors)
        process = Process(*await asyncio.open_connection(sock=channel), lifeline, printed, self.stall_seconds)
        try:
            yield process
        finally:
            await process.end()

    async def run(
        self, job: Job, log: Path | None = None, on_event: Callable[[Event], None] = lambda event: None
    ) -> Result:
        async with self.launch(log) as process:
            process.send(job)
            return await process.result(on_event)

    def close(self) -> None:
        self._requests.close()
        self._zygote.kill()
        self._zygote.wait()

    def _start_zygote(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            # A separate session, so that Ctrl-C reaches only the daemon, which saves the runs first.
            command = [sys.executable, "-P", "-m", "tunerd_server.worker.zygote"]
            self._zygote = subprocess.Popen(command, stdin=theirs.fileno(), stdout=2, start_new_session=True)


async def first_of(*works: Coroutine[Any, Any, Value]) -> Value:
    """Returns the result, or raises the exception, of the first coroutine to end, after cancelling the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def death(exit_code: int | None, who: str = "The worker") -> Problem:
    if exit_code is None:
        how = "was lost when its parent process died"
    elif exit_code < 0:
        how = f"was ended by {signal.Signals(-exit_code).name}"
    else:
        how = f"exited with code {exit_code}"
    was_killed = exit_code == -signal.SIGKILL
    fix = "If nobody killed the process, the machine may be out of memory." if was_killed else "See the run's log."
    return Problem(code="WORKER_DIED", reason=f"{who} {how}.", fix=fix)
