"""The Prometheus metrics of each run, updated from its events."""

import asyncio
import time
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from tunerd_proto.names import full_id
from tunerd_proto.scores import measured
from tunerd_proto.text import state_name
from tunerd_proto.v1 import RUN_STATE_FAILED, RUN_STATE_QUEUED, Event, Run, RunState, StepReport
from tunerd_server.telemetry.fleet import FleetMetrics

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
        self._waiting = gauge(
            "waiting", "1 while the run waits for disk or cache space, or for a missing file or node."
        )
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
        self._step_seconds = Histogram(
            "tunerd_step_duration_seconds", "A step's time.", ["run"], registry=registry, buckets=STEP_BUCKETS
        )
        self._per_run.append(self._step_seconds)
        self._device = gauge("run_device", "1 for each device that the run holds.", "device", "tenant")
        self._queued_seconds = gauge("queued_seconds", "For how long the run has been queued; 0 if it is not.")
        self.fleet = FleetMetrics(registry)
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._devices: dict[str, str] = {}  # What `_device` shows, for the runs that hold any.

    def fleet_only(self) -> CollectorRegistry:
        """A registry without the series that name runs."""
        registry = CollectorRegistry()
        registry.register(_Without(self.registry, self._per_run))
        return registry

    def observe(self, run: Run, event: Event) -> None:
        """`run` is the state after the event."""
        name = full_id(run)
        self._note_activity(name)
        if event.HasField("step_done"):
            self._observe_step(run)
        elif not event.HasField("progress"):
            self.show(run)
            self._validations.labels(name).inc(event.HasField("validation"))
            self._validation_time.labels(name).inc(event.validation.seconds)
            self._restarts.labels(name).inc(event.warning.code in CRASHES)
            if event.HasField("warning"):
                self._warnings.labels(name, event.warning.code).inc()
            if event.state == RUN_STATE_FAILED:
                self.fleet.observe_failure(run.tenant, run.problems[0].code)

    def show(self, run: Run) -> None:
        """Sets the series that follow from the run itself."""
        name, is_queued = full_id(run), run.state == RUN_STATE_QUEUED
        for state in RunState.values()[1:]:
            self._state.labels(name, state_name(state).lower()).set(state == run.state)
        self.fleet.show_queued(run.tenant, run.id, is_queued)
        since = run.state_time.ToNanoseconds() / 1e9
        self._queued_seconds.labels(name).set_function(lambda: time.time() - since if is_queued and since else 0)
        self._note_activity(name)
        self.show_devices(run)
        for counter in (self._restarts, self._skipped, self._samples, self._validations, self._validation_time):
            counter.labels(name)  # Prometheus sees no rise in a series that begins above 0.
        self._step.labels(name).set(run.step)
        self._length.labels(name).set(run.total_steps)
        self._revision.labels(name).set(run.dataset_revision)
        self._waiting.labels(name).set(run.HasField("waiting_for"))
        if run.HasField("last_step"):
            self._show_last_step(name, run.last_step)
        if run.checkpoints:
            written = run.checkpoints[-1].create_time.ToNanoseconds() / 1e9
            self._checkpoint_age.labels(name).set_function(lambda: time.time() - written)
            self._checkpoint_step.labels(name).set(run.checkpoints[-1].step)
        self._show_validation(name, run)
        self._schedule_expiry(run)

    def show_devices(self, run: Run) -> None:
        if self._devices.pop(name := full_id(run), "") != run.device:
            self._device.remove_by_labels({"run": name})
        for device in filter(None, run.device.split(",")):
            self._device.labels(name, device, run.tenant).set(1)
            self._devices[name] = run.device

    def forget(self, run_id: str) -> None:
        if timer := self._expiries.pop(run_id, None):
            timer.cancel()
        for metric in self._per_run:
            metric.remove_by_labels({"run": run_id})

    def _note_activity(self, name: str) -> None:
        now = time.monotonic()
        self._idle.labels(name).set_function(lambda: time.monotonic() - now)

    def _observe_step(self, run: Run) -> None:
        name, report = full_id(run), run.last_step
        self._step.labels(name).set(run.step)
        self._show_last_step(name, report)
        self._samples.labels(name).inc(run.spec.batch_size)
        self._skipped.labels(name).inc(report.skipped)
        self._data_wait.labels(name).inc(report.data_wait_seconds)
        self._checkpoint_wait.labels(name).inc(report.checkpoint_wait_seconds)
        self._step_seconds.labels(name).observe(report.seconds)

    def _show_last_step(self, name: str, report: StepReport) -> None:
        self._loss.labels(name).set(report.loss)
        self._learning_rate.labels(name).set(report.learning_rate)
        self._gradient_norm.labels(name).set(report.gradient_norm)
        self._memory.labels(name).set(report.memory_peak_bytes)
        for metric in (self._data_wait, self._checkpoint_wait, self._step_seconds):
            metric.labels(name)

    def _show_validation(self, name: str, run: Run) -> None:
        if run.last_validation.HasField("loss"):
            self._validation_loss.labels(name).set(run.last_validation.loss)
        for score in self._scores.keys() & measured(run.last_scores).keys():
            self._scores[score].labels(name).set(getattr(run.last_scores, score))
        if run.HasField("best"):
            self._best_step.labels(name).set(run.best.step)
        if run.HasField("last_validation"):
            self._validation_step.labels(name).set(run.last_validation.step)
            self._validation_seconds.labels(name).set(run.last_validation.seconds)

    def _schedule_expiry(self, run: Run) -> None:
        if timer := self._expiries.pop(name := full_id(run), None):
            timer.cancel()
        if run.HasField("end_time"):
            left = run.end_time.seconds + KEEP_ENDED_SECONDS - time.time()
            self._expiries[name] = asyncio.get_running_loop().call_later(left, self.forget, name)
        if len(self._expiries) > MAX_ENDED_RUNS:
            self.forget(next(iter(self._expiries)))


class _Without(Collector):
    def __init__(self, registry: CollectorRegistry, left_out: Iterable[MetricWrapperBase]) -> None:
        self._registry, self._left_out = registry, {family.name for each in left_out for family in each.describe()}

    def collect(self) -> Iterator[Metric]:
        return (family for family in self._registry.collect() if family.name not in self._left_out)
