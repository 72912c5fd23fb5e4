"""tunerd's side: a run through the daemon, with checkpoints, a watcher and a scrape each second."""

import tempfile
import threading
import time
from pathlib import Path

from benchmarks.speed.cases import RANK, RATE, TARGETS
from tests.support.daemon import Daemon
from tunerd import load_spec


def spec_of(case, *overrides):
    spec = {
        "model": {"path": str(case.folder / "model"), "max_text_tokens": case.text_tokens},
        "lora": {"rank": RANK, "targets": list(TARGETS)},
        "device": case.device,
        "precision": "bf16" if case.device == "cuda" else "fp32",
        "gradient_checkpointing": "never",
        "compile": "never",
        "steps": 10**6,
        "batch_size": case.batch_size,
        "microbatch_size": case.batch_size,
        "optimizer": {"learning_rate": RATE},
        "datasets": [{"path": str(case.folder / "images"), "resolution": f"{case.side}x{case.side}"}],
    }
    return load_spec(spec, overrides)


class DaemonRun:
    """Between its turns, its worker is stopped by a signal. All the rest of the time between two steps counts."""

    def __init__(self, case, *overrides):
        self._daemon, self._steps = Daemon(Path(tempfile.mkdtemp(dir=case.folder))), case.steps
        self._worker, self._is_running, self.memory = None, False, 0
        self._closed = threading.Event()
        try:
            self._run = self._daemon.client.start(spec_of(case, *overrides))
            self._events = self._run.watch()
            self._last = self._next_step()
            (self._worker,) = self._daemon.jobs("train")
            self._suspend()
        except BaseException:
            self.close()
            raise
        self.predicted = self._run.status().estimate.step_seconds
        threading.Thread(target=self._scrape, daemon=True).start()

    def turn(self):
        first, resumed, self._is_running = self._last, time.time(), True
        self._worker.resume()
        while self._last.step < first.step + self._steps or _time_of(self._last) < resumed:
            self._last = self._next_step()
        stopped = resumed - self._stopped_at
        self._suspend()
        self.memory = self._last.step_done.memory_peak_bytes
        return (_time_of(self._last) - _time_of(first) - stopped) / (self._last.step - first.step)

    def close(self):
        self._closed.set()
        if self._worker:
            self._worker.resume()
        self._daemon.cancel_all()
        self._daemon.close()

    def _suspend(self):
        self._worker.suspend()
        self._stopped_at, self._is_running = time.time(), False

    def _next_step(self):
        for event in self._events:
            assert event.warning.code != "COMPILE_FAILED", event.message
            if event.HasField("step_done"):
                return event
        raise RuntimeError(f"The run ended: {self._run.status().problems}")

    def _scrape(self):
        while not self._closed.wait(1):
            if self._is_running:
                self._daemon.metrics()


def waits(daemon, case):
    """From each request to the end of the next step, with the data and the handshake cached."""

    def next_step(request):
        started = time.time()
        run, seen = request()
        return run, _time_of(next(event for event in run.watch(after=seen) if event.HasField("step_done"))) - started

    def resume():
        return run, run.resume().last_sequence

    found, spec = {}, spec_of(case, "checkpoint.every=0")
    run, found["start to the first step"] = next_step(lambda: (daemon.client.start(spec), 0))
    for name, hold in (("resume to the first step", False), ("the same after --hold", True)):
        run.pause(hold=hold)
        _, found[name] = next_step(resume)
    swapped = run.swap(list(spec.datasets)).wait().step
    run.wait(step=swapped + 1)
    run.cancel()
    ends = {event.step: _time_of(event) for event in run.watch() if event.HasField("step_done")}
    return found | {"the first step on swapped data": ends[swapped + 1] - ends[swapped]}


def _time_of(event):
    return event.time.ToNanoseconds() / 1e9
