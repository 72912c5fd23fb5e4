"""Tells the user what a dataset's scan assumed and skipped."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tunerd_proto.dataset_files import ALPHA, split_suffix
from tunerd_proto.v1 import DatasetSpec, Problem
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.text import is_unicode
from tunerd_trainer.data.samples import MASK_ROLES, Sample
from tunerd_trainer.data.sources.captions import cleaned
from tunerd_trainer.data.sources.entries import Skip, first_few
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.problems import ProblemError, fixable
from tunerd_trainer.storage.interface import File, printable

log = logging.getLogger(__name__)

MAX_WARNINGS = 10


class ScannedVideo(NamedTuple):
    sample: Sample
    seconds: float
    fps: float  # Its own, on average.


def report_skips(skips: Sequence[Skip], reporter: Reporter) -> None:
    reasons = [f"{skip.name} is skipped: {skip.reason}." for skip in skips]
    for reason in reasons[:MAX_WARNINGS]:
        reporter.warn(Problem(code="IMAGE_SKIPPED", reason=reason))
    if rest := reasons[MAX_WARNINGS:]:
        reason = f"{len(rest)} more images are skipped."
        reporter.warn(Problem(code="IMAGE_SKIPPED", reason=reason, fix="The run's log lists them."))
        log.warning("\n".join(rest))


def code_page_notes(texts: Mapping[File, object]) -> Iterator[str]:
    """The code page of a short text is only a guess, so each detected code page is reported with an example."""
    by_code_page: dict[str, list[str]] = {}
    for file, found in texts.items():
        if isinstance(found, list) and not is_unicode(found[1]):
            by_code_page.setdefault(found[1], []).append(f"{file.name}: {found[0].strip()[:80]}")
    for code_page, examples in by_code_page.items():
        count = f"{len(examples):,} ({printable(examples[0])})"
        yield f"Captions that are not Unicode, read as {code_page}: {count}. If that is wrong, set `encoding`."


def mask_notes(dataset: DatasetSpec, field: str, samples: Sequence[Sample]) -> Iterator[str]:
    """Refuses a dataset that asks for alpha masks and has none, since its masks were probably lost on export."""
    opaque = [each for each in samples if dataset.alpha_mask and each.assets[-1].role != ALPHA]
    if opaque and len(opaque) == len(samples):
        reason = f"`alpha_mask` is set, but no usable image in {printable(dataset.path)} has a transparent pixel."
        raise ProblemError([fixable("DATASET_UNUSABLE", f"{field}.alpha_mask", reason, [f"{field}.alpha_mask=false"])])
    if opaque:
        yield f"Images that are trained on whole, since they have no transparent pixel: {_names(opaque)}."
    if dataset.unmasked_weight and not any(asset.role in MASK_ROLES for each in samples for asset in each.assets):
        yield "`unmasked_weight` has no effect, since no image has a mask."


def default_caption_notes(dataset: DatasetSpec, samples: Sequence[Sample]) -> Iterator[str]:
    with suppress(ValueError):  # Then no sample has it.
        default = cleaned((), dataset.trigger, dataset.default_caption) if dataset.default_caption else ()
        if found := [each for each in samples if each.captions == default]:
            yield f"Images whose caption is `default_caption`: {_names(found)}."


def video_notes(dataset: DatasetSpec, videos: Sequence[ScannedVideo]) -> Iterator[str]:
    if not videos or dataset.frames == 1:
        return
    seconds = dataset.frames / dataset.fps
    if slow := [each.sample for each in videos if each.fps < 0.95 * dataset.fps]:
        yield f"Videos that repeat frames, since their own rate is below `fps`, {dataset.fps:g}: {_names(slow)}."
    if dataset.clip_start != "random" and (long := [each.sample for each in videos if each.seconds > 2 * seconds]):
        yield f"Longer videos of which only {seconds:.1f} s are used (see `frames` and `clip_start`): {_names(long)}."


def still_notes(samples: Sequence[Sample], family: FamilyFacts) -> Iterator[str]:
    """For a video model."""
    if family.starts_from_image and (stills := [each for each in samples if each.shape.frames == 1]):
        yield f"Stills, which teach this model nothing, since it is given each clip's first frame: {_names(stills)}."
    videos = {_stem(each) for each in samples if each.clip}
    if posters := [each for each in samples if videos and not each.clip and _stem(each) in videos]:
        yield f"Images that are named as a video is, and are trained on as well: {_names(posters)}."


def _stem(sample: Sample) -> str:
    return split_suffix(str(sample.target.location))[0] if sample.target.location.row <= 0 else sample.target.sha256


def _names(samples: Sequence[Sample]) -> str:
    return first_few([str(each.target.location).rpartition("/")[2] for each in samples])
