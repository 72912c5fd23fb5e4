"""Logs a run's events to TensorBoard and to Weights & Biases, through accelerate's trackers."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState, tracking
from google.protobuf.json_format import MessageToDict

from tunerd_proto.scores import measured
from tunerd_proto.v1 import Event, RunSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.problems import problem_from
from tunerd_trainer.run.validation.image_files import scored_frames

log = logging.getLogger(__name__)


class Trackers:
    """A tracker that fails is reported and dropped. `key` identifies the run to a tracker across restarts."""

    def __init__(self, spec: RunSpec, folder: Path, key: str, reporter: Reporter) -> None:
        self._folder, self._reporter = folder, reporter
        self._trackers: dict[str, Any] = dict.fromkeys(spec.tracking.trackers)

        def start(name: str, _: object) -> None:
            PartialState()  # accelerate logs nothing without it.
            self._trackers[name] = tracker = _tracker(name, spec, folder, key)
            tracker.start()

        self._each(start)

    def log(self, event: Event) -> None:
        if event.HasField("step_done"):
            names = ("loss", "learning_rate", "gradient_norm", "seconds")
            values = {f"train/{name}": getattr(event.step_done, name) for name in names}
            self._each(lambda _, tracker: tracker.log(values, step=event.step))
        elif event.HasField("validation"):
            self._each(lambda name, tracker: self._log_validation(name, tracker, event))

    def close(self) -> None:
        self._each(lambda _, tracker: tracker.finish())

    def _log_validation(self, name: str, tracker: Any, event: Event) -> None:
        validation = event.validation
        # A requested validation may have other prompts, and so image scores that do not belong on the run's curves.
        values = {
            name: each for name, each in measured(validation).items() if name == "loss" or not validation.on_request
        }
        if scores := {f"validation/{name}": value for name, value in values.items()}:
            tracker.log(scores, step=validation.step)
        for path in (self._folder / image.artifact.name for image in validation.images):
            strip = np.hstack([np.array(frame) for frame in scored_frames(path)])
            options = {"dataformats": "NHWC"} if name == "tensorboard" else {}
            tracker.log_images({f"validation/{path.stem}": strip[None]}, validation.step, **options)

    def _each(self, action: Callable[[str, Any], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                action(name, tracker)
            except Exception as error:
                log.exception("The %s tracker failed", name)
                del self._trackers[name]
                problem = problem_from(error, "TRACKER_FAILED", f"Logging to {name} failed")
                problem.fix = "The run continues without this tracker."
                self._reporter.warn(problem)


def _tracker(name: str, spec: RunSpec, folder: Path, key: str) -> Any:
    if name == "tensorboard":
        return tracking.TensorBoardTracker("tensorboard", folder)
    return tracking.WandBTracker(
        spec.tracking.project or "tunerd",
        name=spec.tracking.name or folder.name,
        id=key,
        resume="allow",
        dir=folder,
        config=MessageToDict(spec, preserving_proto_field_name=True),
        settings={"console": "off", "silent": True},
    )
