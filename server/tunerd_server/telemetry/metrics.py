"""Prometheus metrics, updated from the events of runs."""

import asyncio
import shutil
import time
from functools import partial
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics import MetricWrapperBase

from tunerd_proto.scores import measured
from tunerd_proto.text import state_name
from tunerd_proto.v1 import RUN_STATE_QUEUED, Event, Run, RunState

KEEP_ENDED_SECONDS = 3600
MAX_ENDED_RUNS = 20
CRASHES = ("WORKER_DIED", "WORKER_HUNG", "DAEMON_DIED", "INTERNAL")
STEP_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2.5, 4, 6, 10, 15, 25, 40, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._per_run: list[MetricWrapperBase] = []

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            self._per_run.append(metric := Gauge(f"tunerd_{name}", meaning, ("run", *labels), registry=registry))
            return metric

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            self._per_run.append(metric := Counter(f"tunerd_{name}", meaning, ("run", *labels), registry=registry))
            return metric

        self._state = gauge("run_state", "1 for the state that the run is in, 0 for the others.", "state")
        self._step = gauge("step", "Optimizer steps done.")
        self._length = gauge("total_steps", "The run's length in steps.")
        self._loss = gauge("loss", "The mean loss of the latest step.")
        self._learning_rate = gauge("learning_rate", "The learning rate of the latest step.")
        self._gradient_norm = gauge("gradient_norm", "The latest gradient's L2 norm, before clipping.")
        self._memory = gauge("memory_peak_bytes", "Rank 0's peak memory: allocated on a GPU, or resident on a CPU.")
        self._checkpoint_age = gauge("checkpoint_age_seconds", "The age of the newest checkpoint.")
        self._checkpoint_step = gauge("checkpoint_step", "The step of the newest checkpoint.")
        self._validation_step = gauge("validation_step", "The step of the latest validation.")
        self._validation_seconds = gauge("validation_duration_seconds", "The time that the latest validation took.")
        self._validation_loss = gauge("validation_loss", "The latest held-out loss.")
        self._scores = {
            "likeness": gauge("likeness", "How similar the latest periodic validation's images are to the real ones."),
            "drift": gauge("drift", "How far the images for unrelated prompts have moved from the base model's."),
            "copying": gauge("copying", "The highest similarity of a generated image to a training image."),
        }
        self._best_step = gauge("best_step", "The step of the best checkpoint, by the spec's `validation.best_by`.")
        self._waiting = gauge("waiting", "1 while the run waits for disk space, or for a missing file or node.")
        self._revision = gauge("dataset_revision", "The number of the dataset revision in training.")
        self._idle = gauge("idle_seconds", "The time since the run's latest event.")
        self._restarts = counter("restarts", "Restarts after a job or the daemon died, hung or crashed.")
        self._checkpoint_wait = counter("checkpoint_wait_seconds", "Time that training spent waiting for checkpoints.")
        self._validation_time = counter("validation_seconds", "Time spent on validations.")
        self._samples = counter("samples", "Samples trained on, those redone after a crash included.")
        self._skipped = counter("skipped_steps", "Steps not applied because the loss or gradient was not finite.")
        self._data_wait = counter("data_wait_seconds", "Time that steps spent waiting for their batch.")
        self._validations = counter("validations", "Validations that succeeded.")
        self._warnings = counter("warnings", "Faults that did not end the run, such as WORKER_DIED.", "code")
        histogram = partial(Histogram, registry=registry)
        self._step_seconds = histogram("tunerd_step_duration_seconds", "A step's time.", ["run"], buckets=STEP_BUCKETS)
        self._per_run.append(self._step_seconds)
        self._queued: set[str] = set()
        depth = Gauge("tunerd_queue_depth", "Runs waiting for a device.", registry=registry)
        depth.set_function(lambda: len(self._queued))
        self._rpcs = Counter("tunerd_rpc_requests", "Finished RPCs.", ("method", "code"), registry=registry)
        meaning = "The time to answer an RPC, a wait or a whole stream."
        self._rpc_seconds = histogram("tunerd_rpc_duration_seconds", meaning, ["method"])
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    def watch_disk(self, folder: Path) -> None:
        free = Gauge("tunerd_disk_free_bytes", "Free space on the state folder's disk.", registry=self.registry)
        size = Gauge("tunerd_disk_size_bytes", "The size of the state folder's disk.", registry=self.registry)
        free.set_function(lambda: shutil.disk_usage(folder).free)
        size.set_function(lambda: shutil.disk_usage(folder).total)

    def observe(self, run: Run, event: Event) -> None:
        """`run` is the state after the event."""
        self._note_activity(run)
        if event.HasField("step_done"):
            self._observe_step(run)
        elif not event.HasField("progress"):
            self.show(run)
            self._validations.labels(run.id).inc(event.HasField("validation"))
            self._validation_time.labels(run.id).inc(event.validation.seconds)
            self._restarts.labels(run.id).inc(event.warning.code in CRASHES)
            if event.HasField("warning"):
                self._warnings.labels(run.id, event.warning.code).inc()

    def show(self, run: Run) -> None:
        """Sets the series that follow from the run itself."""
        for state in RunState.values()[1:]:
            self._state.labels(run.id, state_name(state).lower()).set(state == run.state)
        (self._queued.add if run.state == RUN_STATE_QUEUED else self._queued.discard)(run.id)
        self._note_activity(run)
        for counter in (self._restarts, self._skipped, self._samples):
            counter.labels(run.id)  # Prometheus sees no rise in a series that begins above 0.
        self._step.labels(run.id).set(run.step)
        self._length.labels(run.id).set(run.total_steps)
        self._revision.labels(run.id).set(run.dataset_revision)
        if run.checkpoints:
            written = run.checkpoints[-1].create_time.ToNanoseconds() / 1e9
            self._checkpoint_age.labels(run.id).set_function(lambda: time.time() - written)
            self._checkpoint_step.labels(run.id).set(run.checkpoints[-1].step)
        self._waiting.labels(run.id).set(run.HasField("waiting_for"))
        if run.last_validation.HasField("loss"):
            self._validation_loss.labels(run.id).set(run.last_validation.loss)
        for name in self._scores.keys() & measured(run.last_scores).keys():
            self._scores[name].labels(run.id).set(getattr(run.last_scores, name))
        if run.HasField("best"):
            self._best_step.labels(run.id).set(run.best.step)
        if run.HasField("last_validation"):
            self._validation_step.labels(run.id).set(run.last_validation.step)
            self._validation_seconds.labels(run.id).set(run.last_validation.seconds)
        self._schedule_expiry(run)

    def forget(self, run_id: str) -> None:
        if timer := self._expiries.pop(run_id, None):
            timer.cancel()
        for metric in self._per_run:
            metric.remove_by_labels({"run": run_id})

    def observe_rpc(self, method: str, code: str, seconds: float) -> None:
        self._rpcs.labels(method, code).inc()
        self._rpc_seconds.labels(method).observe(seconds)

    def _note_activity(self, run: Run) -> None:
        now = time.monotonic()
        self._idle.labels(run.id).set_function(lambda: time.monotonic() - now)

    def _observe_step(self, run: Run) -> None:
        report = run.last_step
        self._step.labels(run.id).set(run.step)
        self._loss.labels(run.id).set(report.loss)
        self._learning_rate.labels(run.id).set(report.learning_rate)
        self._gradient_norm.labels(run.id).set(report.gradient_norm)
        self._memory.labels(run.id).set(report.memory_peak_bytes)
        self._samples.labels(run.id).inc(run.spec.batch_size)
        self._skipped.labels(run.id).inc(report.skipped)
        self._data_wait.labels(run.id).inc(report.data_wait_seconds)
        self._checkpoint_wait.labels(run.id).inc(report.checkpoint_wait_seconds)
        self._step_seconds.labels(run.id).observe(report.seconds)

    def _schedule_expiry(self, run: Run) -> None:
        if timer := self._expiries.pop(run.id, None):
            timer.cancel()
        if run.HasField("end_time"):
            self._expiries[run.id] = asyncio.get_running_loop().call_later(KEEP_ENDED_SECONDS, self.forget, run.id)
        if len(self._expiries) > MAX_ENDED_RUNS:
            self.forget(next(iter(self._expiries)))
