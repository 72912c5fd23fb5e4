"""Which frames of a video make a clip."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.buckets import Canvas

MAX_FRAMES = 401
RANDOM_STARTS = 5  # Each start is cached as its own latent, so there are only a few, evenly spaced from end to end.
# In seconds. A frame that appears this soon after a time counts as on screen then, since files round their timestamps.
TIME_TOLERANCE = 0.006


class Span(NamedTuple):
    """Consecutive frames of a video that is played at `fps`."""

    start: float  # In seconds.
    frames: int
    fps: float

    def times(self, at_most: int = MAX_FRAMES) -> list[float]:
        """When each frame is on screen. Of more than `at_most`, evenly spaced ones."""
        return [self.start + index / self.fps + TIME_TOLERANCE for index in evenly_spaced(self.frames, at_most)]


class Clip(NamedTuple):
    """The spans of a video that a sample may show."""

    starts: tuple[float, ...]
    frames: int
    fps: float

    def span(self, index: int) -> Span:
        return Span(self.starts[index], self.frames, self.fps)

    def spans(self) -> list[Span]:
        return list(map(self.span, range(len(self.starts))))


def leading_dataset(datasets: Sequence[DatasetSpec]) -> DatasetSpec:
    """The first that is not of stills, if there is one. Validation and later datasets follow its length and rate."""
    return next((each for each in datasets if each.frames > 1), datasets[0])


def clip_of(seconds: float, dataset: DatasetSpec, canvas: Canvas) -> Clip:
    """The clip that `dataset` takes from a video of this duration. Raises ValueError if the video is too short."""
    is_random, fps = dataset.clip_start == "random", dataset.fps
    start = 0 if is_random else float(dataset.clip_start)
    available = max(0, math.ceil((seconds - start - TIME_TOLERANCE) * fps))
    if available < (dataset.min_frames or dataset.frames):
        key = "min_frames" if dataset.min_frames else "frames"
        found = f"{available} at {fps:g} fps" + (f" from second {start:g} on" if start else "")
        hint = f"; set `min_frames` to {canvas.longest_clip(available)} to keep it" if available else ""
        raise ValueError(
            f"the video is too short: `{key}` asks for {getattr(dataset, key)} frames, and its {seconds:.2f} s give "
            f"{found}{hint}"
        )
    frames = canvas.longest_clip(min(available, dataset.frames))
    offsets = evenly_spaced(available - frames + 1, RANDOM_STARTS if is_random else 1)
    return Clip(tuple(start + offset / fps for offset in offsets), frames, fps)


def evenly_spaced(count: int, at_most: int) -> list[int]:
    """Indices below `count`: the first, and if there is room, the last and some between."""
    chosen = min(count, at_most)
    return [index * (count - 1) // max(1, chosen - 1) for index in range(chosen)]
