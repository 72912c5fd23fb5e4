"""Fills the cache. An entry's bits never depend on which other entries are encoded, nor on which process does it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from pathlib import Path

import torch
from PIL.Image import Image

from tunerd_proto.dataset_files import CONTROL
from tunerd_proto.units import format_memory
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.threads import map_ahead
from tunerd_trainer.data.cache import ON_HOST, Cache, Entry, Prompt, read_verified, write_entry
from tunerd_trainer.data.cache_use import cache_lock, mark_droppable, mark_used
from tunerd_trainer.data.clip_encoding import encode_clip
from tunerd_trainer.data.generated import is_generated
from tunerd_trainer.data.image_batches import Row, batch_size_for
from tunerd_trainer.data.image_encoding import control_entry, latent_entries, mask_entry
from tunerd_trainer.data.reading import read_frames_in_order, read_in_order
from tunerd_trainer.data.samples import MASK_ROLES, Crop, View
from tunerd_trainer.data.shares import CAPTIONS, IMAGES, LOADING, WHOLE, Share
from tunerd_trainer.hardware.machine import free_memory, release_memory
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Vae
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.quantization import count_weights
from tunerd_trainer.models.text_encoder_memory import count_text_encoders
from tunerd_trainer.models.text_encoders import TextPipeline
from tunerd_trainer.models.video_family import VideoFamily
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.paths import Storage

# Peak activations of a 128-channel VAE encoder in fp32: about eight maps at full resolution.
VAE_BYTES_PER_PIXEL = 8 * 128 * 4
VIDEO_VAE_BYTES_PER_PIXEL = 4 * VAE_BYTES_PER_PIXEL  # It takes four frames at a time.
# Headroom for this process's CUDA context, and for growth in the training process.
SPARE_BYTES = 3 * 2**30
PROMPTS_READ_AT_ONCE = 128  # Each of their references takes about 4 MB.


@dataclass(frozen=True)
class CacheFiller:
    cache: Cache
    model: BaseModel
    placement: Placement
    reporter: Reporter
    storage: Storage
    generate: Callable[[Iterable[Crop]], Iterator[tuple[Crop, Image]]]  # Gives the pixels of generated class images.
    share: Share = WHOLE
    drop_first: bool = False  # For a window, whose entries must not displace those that other runs may use again.

    def fill(
        self, views: Iterable[View], prompts: Iterable[Prompt] = (), *, verify: bool = False, reserved_bytes: int = 0
    ) -> list[Path]:
        """Encodes what the cache lacks, and returns the views' entries. The text encoders and the VAE load in turn.

        `verify` also replaces damaged entries. `reserved_bytes` of device memory stay free for a training run.
        Of the views' entries, only those in `share` are checked and encoded.
        """
        cache, share, entries = self.cache, self.share, dict[Path, None]()
        is_there = Path.exists if self.drop_first else mark_used

        def is_missing(path: Path, is_own: bool) -> bool:
            entries[path] = None
            return is_own and (not is_there(path) or (verify and not read_verified(path)))

        captions, images = dict[Prompt, None](), dict[Path, Crop]()
        with cache_lock(cache.folder):
            for view in views:
                self.reporter.idle()
                cache.migrate(view)
                captions |= dict.fromkeys(cache.prompts_for(view))
                for crop in view.crops():
                    if is_missing(path := cache.image(crop), share.has_image(crop)):
                        images[path] = crop
            texts = {path: each for each in captions if is_missing(path := cache.text(*each), share.has_text(*each))}
            for prompt in prompts:
                if not (mark_used(cache.prompt(*prompt)) and read_verified(cache.prompt(*prompt))):
                    texts[cache.text(*prompt, ON_HOST if self._encodes_for_a_gpu else "")] = prompt
        if reserved_bytes and (texts or images):
            self._require_room(texts.values(), images.values(), reserved_bytes)
        if texts:
            self._encode_texts(texts)
            release_memory(self.placement.device)
        if images:
            self._encode_images(images)
            release_memory(self.placement.device)
        return list(entries)

    @property
    def _encodes_for_a_gpu(self) -> bool:
        """True if the CPU encodes for a run whose own device is busy training."""
        return self.placement.device.type == "cpu" and self.cache.device_kind != "cpu"

    def _encode_texts(self, texts: dict[Path, Prompt]) -> None:
        model, track = self.model, partial(self.reporter.track, LOADING)
        pipeline = TextPipeline.load(model, self.placement, track, in_fp32=self._encodes_for_a_gpu)

        def encode(path: Path, prompt: Prompt, references: list[Image]) -> list[Entry]:
            return [(path, pipeline.encode(prompt.text, references))]

        # A family that takes no text has empty entries, and no work to report.
        reporter = self.reporter if model.layout.family.takes_text else Reporter()
        self._store(starmap(encode, self._with_pixels(texts)), reporter, CAPTIONS, len(texts))

    def _with_pixels(self, texts: dict[Path, Prompt]) -> Iterator[tuple[Path, Prompt, list[Image]]]:
        """Reads the references of several prompts at once, since a table of images is read from its start each time."""
        storage, paths = self.storage, list(texts)
        pixels: dict[Crop, Image] = {}
        for index, path in enumerate(paths):
            if index % PROMPTS_READ_AT_ONCE == 0:
                coming = paths[index : index + PROMPTS_READ_AT_ONCE]
                pixels = dict(read_in_order(storage, (crop for each in coming for crop in texts[each].references)))
            yield path, texts[path], [pixels[crop] for crop in texts[path].references]

    @torch.no_grad()
    def _encode_images(self, crops: dict[Path, Crop]) -> None:
        vae = self.model.load("vae", self.placement.image_encoder, self.placement.device)
        controls = {crop: path for path, crop in crops.items() if crop.asset.role == CONTROL}
        masks = {crop: path for path, crop in crops.items() if crop.asset.role in MASK_ROLES}
        others = {crop: path for path, crop in crops.items() if crop not in controls and crop not in masks}
        if isinstance(family := self.model.family, VideoFamily):
            latents = self._clip_entries(family, vae, others)
        else:
            latents = latent_entries(self._rows(others), partial(family.encode_image, vae), self.placement)
        pixels = ([control_entry(row)] for row in self._rows(controls))
        weights = ([mask_entry(row, self.cache.latent_factor)] for row in self._rows(masks))
        self._store(chain(latents, pixels, weights), self.reporter, IMAGES, len(crops))

    def _clip_entries(self, family: VideoFamily, vae: Vae, entries: dict[Crop, Path]) -> Iterator[list[Entry]]:
        family.set_vae_tiling(vae, family.spec.vae_tiling == "always")
        parts = self.model.load_image_encoder(self.placement.image_encoder, self.placement.device)
        for crop, frames in self._frames(entries):
            yield [(entries[crop], encode_clip(family, vae, parts, self.placement, crop, frames))]

    def _rows(self, entries: dict[Crop, Path]) -> Iterator[Row]:
        return (Row(entries[crop], crop, image) for crop, (image,) in self._frames(entries))

    def _frames(self, crops: Collection[Crop]) -> Iterator[tuple[Crop, list[Image]]]:
        for each in read_frames_in_order(self.storage, (crop for crop in crops if not is_generated(crop.asset))):
            self.reporter.idle()  # Many large files may be read before a batch is full.
            yield each
        if generated := [crop for crop in crops if is_generated(crop.asset)]:
            for crop, image in self.generate(generated):
                self.reporter.idle()
                yield crop, [image]

    def _require_room(self, texts: Collection[Prompt], crops: Collection[Crop], reserved_bytes: int) -> None:
        """Estimates the memory first, since an OOM here could kill the run that is training on the same device."""
        if any(is_generated(crop.asset) for crop in crops):
            raise refusal("NO_ROOM", "Generating class images needs a second copy of the denoiser.")
        family, text_bytes = self.model.family, 0
        if texts:
            references = ([crop.bucket for crop in prompt.references] for prompt in texts)
            encoders = count_text_encoders(self.model, max(references, key=family.added_text_tokens))
            text_bytes = encoders.bytes(self.placement.compute.itemsize, family.spec.text_quantization)
        needed = max(text_bytes, max(map(self._vae_bytes, crops), default=0)) + SPARE_BYTES
        if crops and "image_encoder" in self.model.layout.configs:
            needed += count_weights(self.model.skeleton("image_encoder")).bytes(self.placement.image_encoder.itemsize)
        if needed > (free := free_memory(self.placement.device, reserved_bytes)):
            raise refusal("NO_ROOM", f"Encoding needs {format_memory(needed)}, and {format_memory(free)} is free.")

    def _vae_bytes(self, crop: Crop) -> int:
        if crop.span and isinstance(family := self.model.family, VideoFamily):
            at_once = family.tile_of(crop.bucket) if family.spec.vae_tiling == "always" else crop.bucket
            return math.prod(at_once) * VIDEO_VAE_BYTES_PER_PIXEL + math.prod(crop.bucket) * crop.span.frames * 3 * 4
        return batch_size_for(crop.bucket) * math.prod(crop.bucket) * VAE_BYTES_PER_PIXEL

    def _store(self, batches: Iterable[list[Entry]], reporter: Reporter, phase: str, total: int) -> None:
        """A thread writes each batch's entries while the next are encoded."""
        reporter.progress(phase, done := 0, total)
        for written in map_ahead(self._write, batches, threads=1):
            reporter.progress(phase, done := done + written, total)

    def _write(self, entries: list[Entry]) -> int:
        for path, tensors in entries:
            write_entry(path, tensors)
            if self.drop_first:
                mark_droppable(path)
        return len(entries)
