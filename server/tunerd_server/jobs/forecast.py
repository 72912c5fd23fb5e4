"""Predicts the order in which the waiting claims will get their devices, and when."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from tunerd_server.jobs.claims import Claim, Line


def forecast(
    line: Line, holders: Iterable[Claim], free: int, devices_for: Callable[[Claim], int]
) -> Iterator[tuple[Claim, float]]:
    """Plays the queue forward. Yields each claim in turn with its wait in seconds, which is infinite if unknown."""
    now, order = 0.0, count()
    running = sorted((each.seconds_left, next(order), each) for each in holders)
    while True:
        claim = line.head()
        if running and not (claim and devices_for(claim) <= free):
            end, _, ended = heapq.heappop(running)
            if end > now:
                line.pass_time(end - now)
            now = end
            line.finish(ended)
            free += devices_for(ended)
            continue
        if not claim or not 0 < devices_for(claim) <= free:
            break
        line.start(claim)
        free -= devices_for(claim)
        heapq.heappush(running, (now + claim.seconds_left, next(order), claim))
        yield claim, now
    while claim := line.head(within_limits=False):  # These wait for something other than a run of their kind.
        line.start(claim)
        yield claim, math.inf
