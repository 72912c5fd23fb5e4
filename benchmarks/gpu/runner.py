"""Runs a stage's cases in a worker process, so that a crash, a hang or a broken CUDA context costs only one case.

A stage is a module whose `cases(device, folder)` gives a function for each name, which returns its figures.
"""

import gc
import importlib
import json
import math
import multiprocessing
import os
import platform
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

SHARE_FOR_ONE_CASE = 0.6  # Of the stage's time, so that one that hangs leaves some for the others.


class NoDeviceError(Exception):
    pass


class SkippedError(Exception):
    """The machine lacks what the case needs."""


class Worker:
    """Its process serves case after case, which saves the imports, until one fails."""

    def __init__(self, log):
        self._log, self._pool = log, None

    def call(self, seconds, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _print_to, (self._log,))
        try:
            return self._pool.submit(function, *arguments).result(None if seconds == math.inf else seconds)
        except SkippedError:
            raise
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._pool:
            for child in multiprocessing.active_children():
                _kill_with_descendants(child.pid)
            self._pool.shutdown()
        self._pool = None


def run_stage(stage, device, words, seconds, output):
    """The figures are written after each case, in case the machine is taken away."""
    deadline, log = time.monotonic() + seconds, output / f"{stage}.log"
    log.write_text("")
    with tempfile.TemporaryDirectory() as folder, closing(Worker(log)) as worker:
        place = (f"benchmarks.gpu.{stage}", device, Path(folder))
        report = {"stage": stage, **worker.call(seconds, _describe, device), "cases": []}
        names = [name for name in worker.call(seconds, _names, *place) if any(word in name for word in words)]
        for name in names:
            left = deadline - time.monotonic()
            limit = left if name == names[-1] else min(left, SHARE_FOR_ONE_CASE * seconds)
            report["cases"].append(case := attempt(worker, name, limit, log, _run, *place, name))
            print(f"{stage}: {name}: {case['outcome']} after {case['seconds']} s", flush=True)
            (output / f"{stage}.json").write_text(json.dumps(report, indent=1))
    return report


def attempt(worker, name, seconds, log, function, *arguments):
    started, case = time.monotonic(), {"name": name, "outcome": "ok", "figures": {}, "cause": ""}
    try:
        if seconds > 0:
            case["figures"] = worker.call(seconds, function, *arguments)
        else:
            case |= {"outcome": "not run", "cause": "the stage ran out of time"}
    except SkippedError as error:
        case |= {"outcome": "skipped", "cause": str(error)}
    except TimeoutError:
        case |= {"outcome": "FAILED", "cause": f"it took more than {seconds:.0f} s"}
    except Exception as error:
        case |= {"outcome": "FAILED", "cause": str(error)}
        with log.open("a") as file:
            file.write(f"\n{name}:\n{traceback.format_exc()}\n")
    return case | {"seconds": round(time.monotonic() - started, 1)}


def table(report):
    lines = [f"{report['stage']} on {report['card']}, with torch {report['torch']} and Python {report['python']}"]
    width = max((len(case["name"]) for case in report["cases"]), default=0)
    for case in report["cases"]:
        figures = ", ".join(f"{name} {value}" for name, value in case["figures"].items())
        cause = " ".join(case["cause"].split())[:200]
        lines.append(f"  {case['name']:<{width}}  {case['outcome']:<8}{case['seconds']:4.0f} s  {figures}{cause}")
    return "\n".join(map(str.rstrip, lines))


def _kill_with_descendants(pid):
    """Any of them may be gone by now, as a crashed worker is."""
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _print_to(log):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _describe(device):
    import torch

    from tunerd_trainer.hardware.machine import describe_machine

    if not (card := next((each for each in describe_machine().devices if each.kind == device), None)):
        raise NoDeviceError(f"torch {torch.__version__} finds no {device} device.")
    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    return {"card": card.name, "memory_bytes": card.memory_bytes, **versions}


def _names(stage, device, folder):
    return list(importlib.import_module(stage).cases(device, folder))


def _run(stage, device, folder, name):
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    print(f"\n{name}:", flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        try:
            return importlib.import_module(stage).cases(device, Path(own))[name]() or {}
        except SkippedError:
            raise
        except Exception as error:  # Not every library's exception survives the way to the parent.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
