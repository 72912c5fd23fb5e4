"""Builds runs' curves from their events. It remembers what it has read, so that a live page costs little."""

import asyncio
import json
import math
import re
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from tunerd_proto.v1 import Event, History, Series
from tunerd_server.runs.ledger import Ledger
from tunerd_server.store.database import Store

# Each series' name, and its field in a step's report.
SERIES = {"training_loss": "loss", "learning_rate": "learning_rate", "gradient_norm": "gradient_norm"}
REQUESTED_IMAGE = re.compile(r"validations/step-\d+-")
EVENTS_PER_PAGE, MAX_REMEMBERED_RUNS = 2000, 64
MAX_SCORES, MAX_WARNINGS, MAX_WARNING_LENGTH, MAX_NAME_LENGTH = 5000, 20, 2000, 1000


class EventIndex:
    """One run's events up to `sequence`, without the steps that were later redone."""

    def __init__(self) -> None:
        self.sequence = 0
        self.steps, self.seconds = array("i"), array("d")
        self.values = {field: array("d") for field in SERIES.values()}
        self.validations: dict[tuple[int, int], int] = {}  # Sequence numbers, by step and, if on request, by sequence.
        self.warnings = Counter[str]()

    def add(self, event: Event) -> None:
        self.sequence = event.sequence
        if event.HasField("step_done"):
            if self.steps and event.step <= self.steps[-1]:
                first = bisect_left(self.steps, event.step)
                del self.steps[first:]
                for column in (self.seconds, *self.values.values()):
                    del column[first:]
            report = event.step_done
            self.steps.append(event.step)
            self.seconds.append(report.seconds)
            for field, values in self.values.items():
                values.append(getattr(report, field))
        elif event.HasField("validation"):
            on_request = _with_origin(event).validation.on_request
            self.validations[event.validation.step, event.sequence if on_request else 0] = event.sequence
        elif event.HasField("warning"):
            self.warnings[event.warning.reason[:MAX_WARNING_LENGTH]] += 1


class Histories:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._indexes: dict[Ledger, EventIndex] = {}  # The least recently used first.

    async def history(self, ledger: Ledger, max_points: int) -> History:
        index, run = await self._index(ledger), ledger.run
        count = bisect_left(index.steps, run.step + 1)  # After a crash, the run is behind its events.
        scores = list(ledger.folder.scores().values())
        history = History(
            series=(
                _series(name, index.steps[:count], index.values[field], max_points) for name, field in SERIES.items()
            ),
            scores=scores[:1] + scores[1:][1 - MAX_SCORES :],
            held_out=ledger.record.recipe.held_out.images,
            warnings=dict(index.warnings.most_common(MAX_WARNINGS)),
            steps=count,
            seconds=sum(index.seconds[:count]),
        )
        with suppress(OSError, ValueError):
            names = json.loads(ledger.folder.held_out_names.read_bytes())
            history.held_out_files.extend(name[-MAX_NAME_LENGTH:] for name in names)
        return history

    async def validations(self, ledger: Ledger, after: int) -> Iterator[Event]:
        """The validation events after this sequence number. Those of steps that were rolled back are left out."""
        found = (await self._index(ledger)).validations.items()
        wanted = sorted(each for (step, _), each in found if each > after and step <= ledger.record.furthest_step)
        return (_with_origin(event) for each in wanted for event in self._store.events(ledger.run.id, each - 1, 1))

    async def _index(self, ledger: Ledger) -> EventIndex:
        self._indexes[ledger] = index = self._indexes.pop(ledger, None) or EventIndex()
        if len(self._indexes) > MAX_REMEMBERED_RUNS:
            del self._indexes[next(iter(self._indexes))]
        while True:
            for event in (events := self._store.events(ledger.run.id, index.sequence, EVENTS_PER_PAGE)):
                index.add(event)
            if len(events) < EVENTS_PER_PAGE:
                return index
            await asyncio.sleep(0)  # Lets other calls through.


def _with_origin(event: Event) -> Event:
    """In the events of 0.1.0, only the name of its images' folder tells that a validation was requested."""
    if any(REQUESTED_IMAGE.match(image.artifact.name) for image in event.validation.images[:1]):
        event.validation.on_request = True
    return event


def _series(name: str, steps: Sequence[int], values: Sequence[float], max_points: int) -> Series:
    series, size = Series(name=name), math.ceil(len(steps) / max_points) or 1
    for start in range(0, len(steps), size):
        group = steps[start : start + size]
        if finite := list(filter(math.isfinite, values[start : start + len(group)])):
            series.steps.append(sum(group) / len(group))
            series.values.append(sum(finite) / len(finite))
    return series
