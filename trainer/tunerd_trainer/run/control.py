"""Passes commands and journal changes from other threads to the training loop."""

import threading
import time
from collections import deque
from collections.abc import Callable

from tunerd_proto.internal import Command, Journal
from tunerd_trainer.core.journal import must_wait

IDLE_REPORT_SECONDS = 0.5


class ControlChannel:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.on_abandon: Callable[[int], None] | None = None  # The loop sets it once there is something to save.
        self._changed = threading.Condition()
        self._commands: deque[Command] = deque()
        self._first_free_step = 0
        self._fenced = False
        self._held = False

    def fence(self) -> int:
        """Returns the first step that has not begun, and blocks that step until `follow` is called.

        The current step continues, so the caller can store a change for the next one without stalling the run.
        """
        with self._changed:
            self._fenced = True
            return self._first_free_step

    def follow(self, journal: Journal) -> None:
        with self._changed:
            self.journal, self._fenced = journal, False
            self._changed.notify_all()

    def request(self, command: Command) -> None:
        """Queues a command for the loop to run between two steps. Only `abandon` runs at once, in its own thread."""
        if command.abandon and self.on_abandon:
            threading.Thread(target=self.on_abandon, args=(command.tag,), daemon=True).start()
            return
        with self._changed:
            self._commands.append(command)
            self._changed.notify_all()

    def hold(self, held: bool) -> None:
        with self._changed:
            self._held = held

    def next(self, step: int, on_idle: Callable[[], None]) -> Command | Journal:
        """Waits for a command and returns it, or waits until `step` may begin and returns the journal for it."""
        with self._changed:
            self._wait_for_command_or(lambda: self._may_begin(step), on_idle)
            if self._commands:
                return self._commands.popleft()
            self._first_free_step = step + 1
            return self.journal

    def wait_for_news(self, journal: Journal, step: int, on_idle: Callable[[], None]) -> float:
        """Gives `step` back unbegun, and waits for a command or another journal. Returns the seconds that it waited."""
        started = time.perf_counter()
        with self._changed:
            self._first_free_step = step
            self._wait_for_command_or(lambda: self.journal is not journal, on_idle)
        return time.perf_counter() - started

    def _wait_for_command_or(self, condition: Callable[[], bool], on_idle: Callable[[], None]) -> None:
        while not self._changed.wait_for(lambda: self._commands or condition(), IDLE_REPORT_SECONDS):
            on_idle()

    def _may_begin(self, step: int) -> bool:
        return not (self._fenced or self._held or must_wait(self.journal, step))
