"""What the daemon knows of one run, fetched once for a page."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tunerd.client.handles import RunHandle
from tunerd_proto.scores import TITLES, measured
from tunerd_proto.text import state_name
from tunerd_proto.v1 import OPERATION_STATE_SUCCEEDED, History, Run, RunChange, Validation, ValidationImage

Points = list[tuple[float, float]]

SERIES_TITLES = {"training_loss": "Training loss", "learning_rate": "Learning rate", "gradient_norm": "Gradient norm"}


class Shot(NamedTuple):
    """What images must share to be generated from the same noise, in any run and at any step."""

    is_for_drift: bool
    prompt: str
    seed: int
    size: str
    repeat: int  # Tells apart the sizes of one prompt in a validation that tunerd 0.1.0 stored.


@dataclass(frozen=True)
class RunData:
    name: str
    handle: RunHandle

    @cached_property
    def run(self) -> Run:
        return self.handle.status()

    @cached_property
    def history(self) -> History:
        return self.handle.history()

    @cached_property
    def validations(self) -> list[Validation]:
        return list(self.handle.validations())

    @property
    def result(self) -> str:
        missed = any(problem.code == "GATE_MISSED" for problem in self.run.problems)
        return "missed a quality gate" if missed else state_name(self.run.state).lower()

    @property
    def changes(self) -> list[RunChange]:
        applied = (change for change in self.run.changes if change.state == OPERATION_STATE_SUCCEEDED)
        return sorted(applied, key=lambda change: change.step)

    @cached_property
    def pictures(self) -> dict[Shot, dict[int, ValidationImage]]:
        """Each shot's images by step, those for drift last. A periodic validation's image wins over a requested one."""
        pictures: dict[Shot, dict[int, ValidationImage]] = {}
        for validation in sorted(self.validations, key=lambda each: each.on_request):
            seen = Counter[Shot]()
            for is_for_drift, images in ((False, validation.images), (True, validation.drift_images)):
                for image in images:
                    shot = Shot(is_for_drift, image.prompt, image.seed, image.size, 0)
                    pictures.setdefault(shot._replace(repeat=seen[shot]), {}).setdefault(validation.step, image)
                    seen[shot] += 1
        return dict(sorted(pictures.items(), key=lambda item: item[0].is_for_drift))

    @property
    def pictured_steps(self) -> list[int]:
        return sorted({step for by_step in self.pictures.values() for step in by_step})

    @cached_property
    def curves(self) -> dict[str, Points]:
        """By title, in the order in which they are shown. Some are empty."""
        series = {each.name: list(zip(each.steps, each.values, strict=True)) for each in self.history.series}
        loss, *others = ((title, series.get(name, [])) for name, title in SERIES_TITLES.items())
        scores = [(each.step, measured(each)) for each in self.history.scores]
        of_scores = (
            (title.capitalize(), [(float(step), values[name]) for step, values in scores if name in values])
            for name, title in TITLES.items()
        )
        return dict([loss, *of_scores, *others])
