"""Lets the sides of a comparison take turns, until the ratios of their step times are known well enough."""

import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

MAX_SPREAD, MIN_ROUNDS = 0.03, 8
FAR_SLOWER = 10  # A baseline that takes this many times as long needs only one turn.


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def take_turns(sides, pairs, max_rounds):
    """Each side's step time in each round. The order reverses every round, so that a drift favours no side."""
    seconds, names = {name: [] for name in sides}, list(sides)
    for _ in range(max_rounds):
        for name in names:
            seconds[name].append(sides[name].turn())
        pairs = [pair for pair in pairs if not _is_settled(ratios(seconds, *pair))]
        names = [name for name in reversed(names) if any(name in pair for pair in pairs)]
    return seconds


def _is_settled(ratios):
    return max(ratios) < 1 / FAR_SLOWER or (len(ratios) >= MIN_ROUNDS and spread(ratios) < MAX_SPREAD)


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
    print(f"  {name:<56}{figure}, of {len(values)}", flush=True)
