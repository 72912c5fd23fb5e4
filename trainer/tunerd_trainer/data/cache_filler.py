"""Fills the cache. Each entry is encoded alone, so that its values never depend on what it was batched with."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image

from tunerd_proto.dataset_files import CONTROL
from tunerd_proto.units import format_memory
from tunerd_trainer.core.imports import no_warnings
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.cache import ON_HOST, Cache, Prompt, read_verified, write_entry
from tunerd_trainer.data.cache_use import cache_lock, mark_used
from tunerd_trainer.data.images import pixels_of
from tunerd_trainer.data.reading import read_in_order
from tunerd_trainer.data.samples import Crop, View
from tunerd_trainer.hardware.machine import free_memory, release_memory
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.text_encoder_memory import count_text_encoders
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.paths import Storage

# Peak activations of a 128-channel VAE encoder in fp32: about eight maps at full resolution.
VAE_BYTES_PER_PIXEL = 8 * 128 * 4
# Headroom for this process's CUDA context, and for growth in the training process.
SPARE_BYTES = 3 * 2**30
PROMPTS_READ_AT_ONCE = 128  # Each of their references takes about 4 MB.


@dataclass(frozen=True)
class CacheFiller:
    cache: Cache
    model: BaseModel
    placement: Placement
    reporter: Reporter

    def fill(
        self, views: Iterable[View], prompts: Iterable[Prompt] = (), *, verify: bool = False, reserved_bytes: int = 0
    ) -> list[Path]:
        """Encodes what the cache lacks, and returns the views' entries. The text encoders and the VAE load in turn.

        `verify` also replaces damaged entries. `reserved_bytes` of device memory stay free for a training run.
        """
        cache, entries = self.cache, dict[Path, None]()

        def is_missing(path: Path) -> bool:
            entries[path] = None
            return not mark_used(path) or (verify and not read_verified(path))

        captions, images = dict[Prompt, None](), dict[Path, Crop]()
        with cache_lock(cache.folder):
            for view in views:
                cache.migrate(view)
                captions |= dict.fromkeys(cache.prompts_for(view))
                images |= {path: crop for crop in view.crops() if is_missing(path := cache.image(crop))}
            texts = {path: caption for caption in captions if is_missing(path := cache.text(*caption))}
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

    @torch.no_grad()
    def _encode_texts(self, texts: dict[Path, Prompt]) -> None:
        model, placement = self.model, self.placement
        names = self.reporter.track("load text encoders", model.layout.family.text_parts)
        if self._encodes_for_a_gpu:  # Most CPUs are many times slower in half precision.
            parts = {name: model.load_mapped(name, torch.float32) for name in names}
        else:
            settings = (model.family.spec.text_quantization, placement.compute, placement.device)
            parts = {name: model.load_text_part(name, *settings) for name in names}
        pipeline = model.family.pipeline(**parts)
        takes_text = model.layout.family.takes_text  # If not, the entries are empty, and there is no work to report.
        storage = Storage(self.cache.folder)
        for path, prompt, references in self._with_pixels(storage, texts, "encode captions" if takes_text else ""):
            with no_warnings():  # The warnings are about truncated captions, which the scan has already counted.
                encoded = model.family.encode_edit(pipeline, prompt.text, references)
            if self._encodes_for_a_gpu:
                encoded |= {
                    name: each.to(placement.compute) for name, each in encoded.items() if each.is_floating_point()
                }
            _store(path, encoded, f"The caption {prompt.text!r}")

    def _with_pixels(
        self, storage: Storage, texts: dict[Path, Prompt], phase: str
    ) -> Iterator[tuple[Path, Prompt, list[Image]]]:
        """Reads the references of several prompts at once, since a table of images is read from its start each time."""
        paths = list(texts)
        pixels: dict[Crop, Image] = {}
        for index, path in enumerate(self.reporter.track(phase, paths) if phase else paths):
            if index % PROMPTS_READ_AT_ONCE == 0:
                coming = paths[index : index + PROMPTS_READ_AT_ONCE]
                pixels = dict(read_in_order(storage, (crop for each in coming for crop in texts[each].references)))
            yield path, texts[path], [pixels[crop] for crop in texts[path].references]

    @torch.no_grad()
    def _encode_images(self, crops: dict[Path, Crop]) -> None:
        device, dtype = self.placement.device, self.placement.image_encoder
        vae, images = self.model.load("vae", dtype, device), read_in_order(Storage(self.cache.folder), crops.values())
        for _, (crop, image) in zip(self.reporter.track("encode images", list(crops)), images, strict=True):
            if crop.asset.role == CONTROL:
                write_entry(self.cache.image(crop), {"pixels": torch.from_numpy(np.array(image)).permute(2, 0, 1)})
            else:
                pixels = torch.from_numpy(pixels_of(image))[None].to(device, dtype)
                mean, std = self.model.family.encode_image(vae, pixels)
                _store(self.cache.image(crop), {"mean": mean[0], "std": std[0]}, str(crop.asset.location))

    def _require_room(self, texts: Collection[Prompt], crops: Iterable[Crop], reserved_bytes: int) -> None:
        """Estimates the memory first, since an OOM here could kill the run that is training on the same device."""
        family, text_bytes = self.model.family, 0
        if texts:
            references = ([crop.bucket for crop in prompt.references] for prompt in texts)
            encoders = count_text_encoders(self.model, max(references, key=family.added_text_tokens))
            text_bytes = encoders.bytes(self.placement.compute.itemsize, family.spec.text_quantization)
        pixels = max((math.prod(crop.bucket) for crop in crops), default=0)
        needed = max(text_bytes, pixels * VAE_BYTES_PER_PIXEL) + SPARE_BYTES
        if needed > (free := free_memory(self.placement.device, reserved_bytes)):
            raise refusal("NO_ROOM", f"Encoding needs {format_memory(needed)}, and {format_memory(free)} is free.")


def _store(path: Path, tensors: dict[str, torch.Tensor], source: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        fix = "Use --set precision=bf16 or fp32. If the run already uses one of those, the model's encoder is damaged."
        raise refusal("ENCODING_NOT_FINITE", f"{source} encodes to values that are not finite.", fix)
    write_entry(path, tensors)
