"""Shows a run's events as they come: bars on a terminal, a few plain lines in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TextIO

from tunerd.client.client import Client
from tunerd.client.handles import RunHandle
from tunerd.errors import FailedError, TunerdError
from tunerd_proto.units import format_bytes, format_duration
from tunerd_proto.v1 import RUN_STATE_FAILED, Event, Progress, RunSpec

LINE_INTERVAL_SECONDS = 10
CATCH_UP_SECONDS = 2
SLOW_CHECK_SECONDS = 2


class Lines:
    """Progress for a log: a line when a phase begins, at intervals, and when it ends unless it was very short."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._printed_at: dict[str, float] = {}

    def line(self, text: str) -> None:
        print(text, file=self._out, flush=True)

    def advance(self, phase: str, done: int, total: int, text: str, now: float) -> None:
        quiet = now - self._printed_at.get(phase, 0)
        if quiet >= LINE_INTERVAL_SECONDS or (done >= total and (quiet >= 1 or phase == "train")):
            self.line(text)
            self._printed_at[phase] = now
        if done >= total:
            del self._printed_at[phase]

    def transfer(self, phase: str, done: int, total: int) -> None:
        self.advance(phase, done, total, f"{phase} {format_bytes(done)} of {format_bytes(total)}", time.time())

    def count(self, progress: Progress) -> None:
        phase, done, total = progress.phase, progress.done, progress.total
        self.advance(phase, done, total, f"{phase} {done}/{total}", time.time())

    def clear(self) -> None:
        self._printed_at.clear()

    def close(self) -> None:
        self._out.flush()


class Bars(Lines):
    """Progress for a terminal: a bar for each running phase, below the printed lines."""

    def __init__(self, out: TextIO) -> None:
        from rich import console, progress  # Here, to keep the other commands' start quick.

        super().__init__(out)
        columns = (
            progress.SpinnerColumn(),
            progress.BarColumn(24),
            progress.TextColumn("{task.description}", markup=False),
        )
        self._bars = progress.Progress(
            *columns, console=console.Console(file=out), transient=True, redirect_stdout=False
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._bars.start()

    def line(self, text: str) -> None:
        self._bars.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def advance(self, phase: str, done: int, total: int, text: str, now: float) -> None:
        if phase not in self._tasks:
            self._tasks[phase] = self._bars.add_task(text)
        self._bars.update(self._tasks[phase], completed=done, total=total, description=text)
        if done >= total:
            self._bars.remove_task(self._tasks.pop(phase))
            if phase == "train":
                self.line(text)

    def clear(self) -> None:
        while self._tasks:
            self._bars.remove_task(self._tasks.popitem()[1])

    def close(self) -> None:
        self._bars.stop()


class Display:
    def __init__(self, run: RunHandle, screen: Lines) -> None:
        self._run, self._screen = run, screen
        self._total_steps, self._step_seconds = 0, 0.0
        self._length_may_differ = False
        self._phase_starts: dict[str, tuple[float, int]] = {}

    def show(self, event: Event) -> None:
        now = event.time.ToNanoseconds() / 1e9
        if event.HasField("step_done"):
            if event.step >= self._total_steps or self._length_may_differ:
                self._length_may_differ = False
                self._total_steps = self._run.status().total_steps
            self._step_seconds += (event.step_done.seconds - self._step_seconds) * (0.1 if self._step_seconds else 1)
            left = self._step_seconds * (self._total_steps - event.step)
            text = f"{event.message}  {self._step_seconds:.2f} s/step{_eta(left)}"
            self._screen.advance("train", event.step, self._total_steps, text, now)
        elif event.HasField("progress"):
            phase, done, total = event.progress.phase, event.progress.done, event.progress.total
            if done == 0 or phase not in self._phase_starts:
                self._phase_starts[phase] = (now, done)
            began, done_then = self._phase_starts[phase]
            left = (now - began) / (done - done_then) * (total - done) if done > done_then else 0
            self._screen.advance(phase, done, total, event.message + _eta(left), now)
        else:
            self._length_may_differ |= event.HasField("update_applied")
            if event.HasField("state") or event.HasField("warning"):
                self._screen.clear()
            # The command's own error follows, with the causes.
            self._screen.line(f"FAILED at step {event.step}." if event.state == RUN_STATE_FAILED else event.message)

    def transfer(self, done: int, total: int) -> None:
        self._screen.transfer("save", done, total)


def screen_on(out: TextIO) -> closing[Lines]:
    return closing(Bars(out) if out.isatty() else Lines(out))


@contextmanager
def display(run: RunHandle, out: TextIO) -> Iterator[Display]:
    with screen_on(out) as screen:
        yield Display(run, screen)


def uploaded(client: Client, spec: RunSpec) -> RunSpec:
    with screen_on(sys.stderr) as screen:
        return client.upload(spec, on_bytes=partial(screen.transfer, "upload"))


@contextmanager
def following(run: RunHandle, after: int | None = None) -> Iterator[Display]:
    """Shows the run's events on standard error while the block waits for something. By default, only new ones."""
    shown = run.status().last_sequence if after is None else after
    progressed, over = threading.Condition(), False

    def follow() -> None:
        nonlocal shown, over
        with suppress(TunerdError, ValueError):  # The caller sees the same error; ValueError is a closed channel.
            for event in run.watch(after=shown):
                with progressed:
                    if over:
                        return
                    screen.show(event)
                    shown = event.sequence
                    progressed.notify()
        with progressed:
            over = True
            progressed.notify()

    def finish(last: int) -> None:
        nonlocal over
        with progressed:
            progressed.wait_for(lambda: over or shown >= last, CATCH_UP_SECONDS)
            over = True

    with display(run, sys.stderr) as screen:
        threading.Thread(target=follow, daemon=True).start()
        last = 0
        try:
            yield screen
            last = run.status().last_sequence
        except FailedError:
            last = run.status().last_sequence
            raise
        finally:
            finish(last)


@contextmanager
def checking() -> Iterator[None]:
    """The spec check is one call with no progress events, so say what it is doing if it takes a while."""
    note = "Listing the data, probing the device and doing a dry run."
    timer = threading.Timer(SLOW_CHECK_SECONDS, print, [note], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _eta(seconds: float) -> str:
    return f"  ETA {format_duration(seconds)}" if seconds >= 1 else ""
