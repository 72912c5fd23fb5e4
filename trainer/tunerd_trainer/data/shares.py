"""Divides the encoding among processes, and adds up their progress."""

import zlib
from dataclasses import dataclass

from tunerd_proto.v1 import Progress
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.samples import Crop

PHASES = SHUFFLING, LOADING, CAPTIONS, IMAGES = ("shuffle", "load text encoders", "encode captions", "encode images")


@dataclass(frozen=True)
class Share:
    """An entry's content decides its share, so the processes agree without talking, whatever each finds cached."""

    index: int = 0
    count: int = 1

    def has_image(self, crop: Crop) -> bool:
        """All crops of an image are in one share, so that only one process decodes it."""
        return self._has(crop.asset.sha256)

    def has_text(self, caption: str, references: tuple[Crop, ...]) -> bool:
        """The empty caption is in share 0, which also encodes it as a validation prompt."""
        return self._has(caption + "".join(crop.asset.sha256 for crop in references))

    def _has(self, content: str) -> bool:
        return zlib.crc32(content.encode(errors="surrogatepass")) % self.count == self.index


WHOLE = Share()


class TotalProgress:
    """Reports the shares' progress as one process would: a phase at a time, each with a total that does not change."""

    def __init__(self, shares: int, reporter: Reporter) -> None:
        self._reporter = reporter
        self._phases_begun = [0] * shares  # A phase that a share skips counts as begun.
        self._latest: dict[str, dict[int, Progress]] = {phase: {} for phase in PHASES}
        self._reported: dict[str, int] = {}

    def update(self, share: int, progress: Progress) -> None:
        self._latest[progress.phase][share] = progress
        self._reach(share, PHASES.index(progress.phase) + 1)

    def finish(self, share: int) -> None:
        self._reach(share, len(PHASES))

    def _reach(self, share: int, phases_begun: int) -> None:
        self._phases_begun[share] = phases_begun
        for phase in PHASES[: min(self._phases_begun)]:
            shares = self._latest[phase].values()
            done, total = sum(each.done for each in shares), sum(each.total for each in shares)
            if shares and phase not in self._reported and done:
                self._reporter.progress(phase, 0, total)
            if shares and self._reported.get(phase) != done:
                self._reported[phase] = done
                self._reporter.progress(phase, done, total)
