"""The space that a view's cache entries take: as they are on disk, or at most this much once they are encoded."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tunerd_proto.dataset_files import CONTROL
from tunerd_trainer.data.cache import Cache, Prompt
from tunerd_trainer.data.samples import MASK_ROLES, Crop, View
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Family
from tunerd_trainer.models.video_family import VideoFamily

HEADER_BYTES = 128  # For each tensor.
TEMPLATE_TOKENS = 64  # A token covers at least one byte of the caption, but for these.
TOKEN_ID_BYTES = 8  # An entry may also have each token's id or its attention mask.


class SizedEntry(NamedTuple):
    path: Path
    size: int
    is_missing: bool
    is_text: bool
    sources: tuple[Crop, ...]  # The images that are read to encode it.


class EntrySizes:
    """Gives each entry once, however many views have it."""

    def __init__(self, cache: Cache, family: Family, placement: Placement) -> None:
        self._cache, self._family, self._placement = cache, family, placement
        self._seen: set[str] = set()

    def new_in(self, view: View) -> Iterator[SizedEntry]:
        for crop in view.crops():
            if self._is_new(path := self._cache.image(crop)):
                yield _sized(path, self.image_bytes(crop), (crop,), is_text=False)
        for prompt in self._cache.prompts_for(view):
            if self._is_new(path := self._cache.text(*prompt)):
                yield _sized(path, self.text_bytes(prompt), prompt.references, is_text=True)

    def image_bytes(self, crop: Crop) -> int:
        latents, pixels = self._family.layout.latents, math.prod(crop.bucket)
        if crop.asset.role == CONTROL:
            return 3 * pixels + HEADER_BYTES
        if isinstance(family := self._family, VideoFamily) and crop.asset.role not in MASK_ROLES:
            shapes = (*[family.latent_shape(crop.shape)] * 2, *family.condition_shapes(crop.shape).values())
            return sum(math.prod(shape) * self._placement.image_encoder.itemsize + HEADER_BYTES for shape in shapes)
        channels = 1 if crop.asset.role in MASK_ROLES else 2 * latents.channels
        return channels * pixels // latents.factor**2 * self._placement.image_encoder.itemsize + 2 * HEADER_BYTES

    def text_bytes(self, prompt: Prompt) -> int:
        family, size = self._family, HEADER_BYTES
        added = family.added_text_tokens([crop.bucket for crop in prompt.references]) if prompt.references else 0
        own_tokens = math.inf if family.layout.family.pads_text else len(prompt.text.encode()) + TEMPLATE_TOKENS
        for tokens, *rest in self._text_shapes:
            per_token = math.prod(rest) * self._placement.compute.itemsize + TOKEN_ID_BYTES
            size += int(min(tokens, own_tokens if rest else tokens) + added) * per_token + HEADER_BYTES
        return size

    @cached_property
    def _text_shapes(self) -> list[tuple[int, ...]]:
        return list(self._family.text_shapes().values())

    def _is_new(self, path: Path) -> bool:
        is_new = path.name not in self._seen
        self._seen.add(path.name)
        return is_new


def _sized(path: Path, at_most: int, sources: tuple[Crop, ...], *, is_text: bool) -> SizedEntry:
    with suppress(FileNotFoundError):
        return SizedEntry(path, path.stat().st_size, False, is_text, sources)
    return SizedEntry(path, at_most, True, is_text, sources)
