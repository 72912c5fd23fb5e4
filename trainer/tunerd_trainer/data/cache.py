"""Latents and text embeddings on disk, keyed by everything that determines their values."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from tunerd_proto.dataset_files import CONTROL
from tunerd_proto.internal import Recipe
from tunerd_trainer.core.buckets import crop_of
from tunerd_trainer.core.files import key_of, write_file
from tunerd_trainer.core.text_settings import encodes_captions_live
from tunerd_trainer.data.cache_use import LATENTS, TEXTS, mark_used
from tunerd_trainer.data.generated import INFERENCE_STEPS, is_generated
from tunerd_trainer.data.images import PREPROCESSING_VERSION
from tunerd_trainer.data.samples import MASK_ROLES, Crop, View
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.problems import refusal

CHECKSUM_BYTES = 4
ON_HOST = "host"  # Replaces the device kind in the key of a text that the CPU encoded in fp32 for a GPU run.

Entry = tuple[Path, dict[str, Tensor]]


class Prompt(NamedTuple):
    """All that a text encoder is given."""

    text: str
    references: tuple[Crop, ...] = ()


@dataclass(frozen=True)
class Cache:
    """One run's view of the cache that all runs share."""

    folder: Path
    device_kind: str
    image_encoder: str
    text_encoder: str
    image_generator: str
    latent_factor: int
    text_depends_on_references: bool
    drops_captions: bool
    has_captions: bool  # False if the run encodes them as it trains.

    @classmethod
    def of(cls, folder: Path, recipe: Recipe) -> "Cache":
        spec, family, placement = recipe.spec, BaseModel(recipe).family, Placement.of(recipe.spec, "cpu")
        layout = family.layout

        def digests(*parts: str) -> list[tuple[str, str]]:
            return [(name, recipe.model.files[name]) for name in layout.files_of(*parts)]

        settings = {name: value for name, value in layout.index.items() if _is_setting(value)}
        encoding = (layout.family.name, layout.family.text_encoding_version)
        text = (*encoding, digests(*layout.family.text_parts), settings, spec.model.max_text_tokens)
        image = (digests("vae", *layout.image_encoder_parts), PREPROCESSING_VERSION, placement.image_encoder, spec.tf32)
        image_key = key_of(
            *image, *([layout.family.name, spec.model.vae_tiling == "always"] if layout.family.video else [])
        )
        text_key = key_of(*text, spec.model.text_quantization, placement.compute, spec.tf32, *family.text_settings())
        sampling = (INFERENCE_STEPS, layout.distilled(spec.model.path), spec.objective.prediction)
        denoiser = (digests(*layout.denoisers, *layout.idle_experts, "scheduler"), spec.model.quantization)
        generator_key = key_of(text_key, denoiser, sampling, spec.objective.zero_terminal_snr)
        sees_references = bool(layout.family.references and layout.family.references.reach_text_encoder)
        captions = (sees_references, spec.caption_dropout > 0, not encodes_captions_live(spec))
        return cls(folder, spec.device, image_key, text_key, generator_key, layout.latents.factor, *captions)

    def image(self, crop: Crop) -> Path:
        """A control image is stored as pixels, and a mask at the latents' size. The others are stored as latents."""
        encoding: tuple[object, ...] = (self.image_encoder, self.device_kind)
        if crop.asset.role == CONTROL:
            encoding = (CONTROL, PREPROCESSING_VERSION)
        elif crop.asset.role in MASK_ROLES:
            encoding = (crop.asset.role, PREPROCESSING_VERSION, self.latent_factor)
        elif is_generated(crop.asset):
            encoding += (self.image_generator,)
        return self._entry(LATENTS, *encoding, *_identity(crop))

    def format_1_entry(self, view: View) -> Path:
        """Format 1 stored a target's latents and its control image's pixels in one entry."""
        target, *others = view.crops()
        hashes = (crop.asset.sha256 for crop in others)
        return self._entry(LATENTS, self.image_encoder, self.device_kind, *_identity(target), *hashes)

    def migrate(self, view: View) -> None:
        """Splits such an entry by role, since a paused run's source files may be gone."""
        if has_control(view) and (data := read_verified(combined := self.format_1_entry(view))):
            (target, control), tensors = view.crops(), safetensors.torch.load(data)
            write_entry(self.image(control), {"pixels": tensors.pop("conditioning")})
            write_entry(self.image(target), tensors)
            combined.unlink(missing_ok=True)

    def prompt_of(self, text: str, references: Sequence[Crop]) -> Prompt:
        return Prompt(text, tuple(references) if self.text_depends_on_references else ())

    def prompts_for(self, view: View) -> list[Prompt]:
        """The view's caption and, for caption dropout, the empty one."""
        if not self.has_captions:
            return []
        references = view.references()
        empty = self.prompt_of("", references if self.drops_captions else ())
        return [empty, self.prompt_of(view.caption, references)]

    def text(self, caption: str, references: Sequence[Crop] = (), device_kind: str = "") -> Path:
        seen = [(PREPROCESSING_VERSION, *_identity(crop)) for crop in self.prompt_of(caption, references).references]
        return self._entry(TEXTS, self.text_encoder, device_kind or self.device_kind, caption, *seen)

    def prompt(self, prompt: str, references: Sequence[Crop] = ()) -> Path:
        """Validation prompts do not affect the weights, so an entry that the CPU encoded is good enough."""
        own = self.text(prompt, references)
        return own if own.exists() else self.text(prompt, references, ON_HOST)

    def _entry(self, kind: str, *parts: object) -> Path:
        key = key_of(*parts)
        return self.folder.joinpath(kind, key[:2], key)


def _is_setting(value: object) -> bool:
    """Of the entries in a pipeline's index, switches and lists of layers may change how a caption is encoded."""
    return isinstance(value, bool) or (isinstance(value, list) and {type(each) for each in value} == {int})


def has_control(view: View) -> bool:
    return any(asset.role == CONTROL for asset in view.sample.assets)


def write_entry(path: Path, tensors: dict[str, Tensor]) -> None:
    data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    write_file(path, _checksum(data) + data, durable=False)  # A partial entry fails its checksum and is rebuilt.
    mark_used(path)


def read_entry(path: Path) -> dict[str, Tensor]:
    if not (data := read_verified(path)):
        raise refusal("CACHE_DAMAGED", f"The cache entry {path} is damaged or missing.", "Try again.")
    return safetensors.torch.load(data)


def read_verified(path: Path) -> bytes:
    """Returns b"" if the entry is missing or damaged. Deletes a damaged entry, so that it is encoded again."""
    try:
        with path.open("rb") as file:
            checksum, data = file.read(CHECKSUM_BYTES), file.read()
    except FileNotFoundError:
        return b""
    if data and checksum == _checksum(data):
        return data
    path.unlink(missing_ok=True)
    return b""


def _identity(crop: Crop) -> tuple[object, ...]:
    framing = (crop.bucket, crop_of(crop.source, crop.bucket, crop.place), crop.flipped, crop.background)
    return crop.asset.sha256, *framing, *(crop.span or ())


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES)
