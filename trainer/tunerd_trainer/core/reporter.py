"""Sends the trainer's events, progress and warnings to its caller."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tunerd_proto.internal import Report
from tunerd_proto.v1 import Event, Problem, Progress

T = TypeVar("T")

PROGRESS_INTERVAL_SECONDS, IDLE_INTERVAL_SECONDS = 0.5, 0.25


class Reporter:
    """Wraps a `send` function, which must be safe to call from any thread."""

    def __init__(self, send: Callable[[Report], None] = lambda report: None) -> None:
        self._send = send
        self._next_progress = self._next_idle = 0.0

    def event(self, event: Event, tag: int = 0) -> None:
        self._send(Report(event=event, tag=tag))

    def idle(self) -> None:
        """Sends a heartbeat, so that waiting is not mistaken for a hang."""
        if (now := time.monotonic()) >= self._next_idle:
            self._next_idle = now + IDLE_INTERVAL_SECONDS
            self._send(Report())

    def warn(self, problem: Problem, tag: int = 0) -> None:
        self.event(Event(warning=problem), tag)

    def progress(self, phase: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done in (0, total) or now >= self._next_progress:
            self._next_progress = now + PROGRESS_INTERVAL_SECONDS
            self.event(Event(progress=Progress(phase=phase, done=done, total=total)))

    def track(self, phase: str, items: Sequence[T]) -> Iterator[T]:
        for done, item in enumerate(items):
            self.progress(phase, done, len(items))
            yield item
        if items:
            self.progress(phase, len(items), len(items))
