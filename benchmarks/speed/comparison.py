"""Lets the sides of a comparison take turns, until the ratios of their step times are known well enough."""

import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

MAX_SPREAD, MIN_ROUNDS = 0.03, 8
FAR_SLOWER = 5  # A side that takes this many times as long as the first needs only one turn.


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def take_turns(sides, pairs, max_rounds):
    """Each side's step time in each round. The order reverses every round, so that a drift favours no side."""
    seconds = {name: [] for name in sides}
    names, first = list(sides), next(iter(sides))
    for _ in range(max_rounds):
        for name in names:
            seconds[name].append(sides[name].turn())
        names = [name for name in reversed(names) if min(seconds[name]) < FAR_SLOWER * max(seconds[first])]
        spreads = (spread(ratios(seconds, *pair)) for pair in pairs if set(pair) <= set(names))
        if len(seconds[first]) >= MIN_ROUNDS and max(spreads, default=0) < MAX_SPREAD:
            break
    return seconds


def ratios(seconds, side, baseline):
    return [mine / theirs for mine, theirs in zip(seconds[side], seconds[baseline], strict=False)]


def interval(values):
    """The median's 95% confidence interval, from the order of the values alone."""
    rank = max(0, math.floor((len(values) - 1.96 * math.sqrt(len(values))) / 2) - 1)
    return sorted(values)[rank], sorted(values)[-1 - rank]


def spread(values):
    low, high = interval(values)
    return (high - low) / statistics.median(values)


def show(name, values, unit=""):
    low, high = interval(values)
    figure = f"{statistics.median(values):9.3f} ({low:.3f} to {high:.3f}){unit}"
    print(f"  {name:<52}{figure}, of {len(values)}", flush=True)
