"""Runs the sides of a comparison, and prints its figures."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(name, values, unit=""):
    print(f"  {name:<44}{statistics.median(values):9.3f} ({min(values):.3f} to {max(values):.3f}){unit}", flush=True)
