"""Fills the cache. Each entry is encoded alone, so that its bits never depend on its neighbours."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from tunerd_proto.internal.job_pb2 import Encode
from tunerd_trainer.data.cache import ON_HOST, sound_bytes, write_entry
from tunerd_trainer.data.cache_use import cache_lock, mark_used, note_cached
from tunerd_trainer.data.images import pixels_of
from tunerd_trainer.data.reading import conditioning_of, images_of
from tunerd_trainer.data.samples import View
from tunerd_trainer.hardware.machine import free_memory, release_memory
from tunerd_trainer.imports import no_warnings
from tunerd_trainer.models.quantization import count_weights
from tunerd_trainer.problems import refusal
from tunerd_trainer.run.context import RunContext
from tunerd_trainer.run.journal import MAX_STEPS, spec_at
from tunerd_trainer.storage.paths import Storage

# Peak activations of a 128-channel VAE encoder in fp32: about eight maps at full resolution.
VAE_BYTES_PER_PIXEL = 8 * 128 * 4
# For the process's own CUDA context, the text encoders' activations, and growth in the training process.
SPARE_BYTES = 3 * 2**30


def encode(context: RunContext, wanted: Encode, *, reserved_bytes: int = 0) -> None:
    """Encodes what the cache lacks. The text encoders and the VAE are loaded in turn, and freed."""
    cache = context.cache
    views = context.views_to_come(wanted.from_step) if wanted.HasField("from_step") else None
    texts, images, entries = _lacking(context, views or (), [""] if views else [], wanted.verify)
    if views:
        note_cached(spec_at(context.recipe, MAX_STEPS), cache.folder, entries)
    with cache_lock(cache.folder):
        for prompt in (*wanted.prompts, ""):
            if not (mark_used(cache.prompt(prompt)) and sound_bytes(cache.prompt(prompt))):
                texts[cache.text(prompt, ON_HOST if _stands_in(context) else "")] = prompt
    if reserved_bytes:
        _require_room(context, bool(texts), list(images.values()), reserved_bytes)
    _fill(context, texts, images)


def encode_held_out(context: RunContext) -> None:
    texts, images, _ = _lacking(context, context.held_out(), [], verify=False)
    _fill(context, texts, images)


def _lacking(
    context: RunContext, views: Iterable[View], more_captions: Iterable[str], verify: bool
) -> tuple[dict[Path, str], dict[Path, View], list[Path]]:
    """The texts and the images that must be encoded, and the entries of all."""
    entries: dict[Path, None] = {}

    def is_present(path: Path) -> bool:
        entries[path] = None
        return mark_used(path) and (not verify or bool(sound_bytes(path)))

    cache, captions, images = context.cache, dict.fromkeys(more_captions), {}
    with cache_lock(cache.folder):
        for view in views:
            captions[view.caption] = None
            if not is_present(path := cache.latent(view)):
                images[path] = view
        texts = {path: caption for caption in captions if not is_present(path := cache.text(caption))}
    return texts, images, list(entries)


@torch.no_grad()
def _fill(context: RunContext, texts: dict[Path, str], images: dict[Path, View]) -> None:
    if texts:
        _encode_texts(context, texts)
        release_memory(context.placement.device)
    if images:
        _encode_images(context, images)
        release_memory(context.placement.device)


def _stands_in(context: RunContext) -> bool:
    """True if the CPU encodes for a run whose own device is busy training."""
    return context.placement.device.type == "cpu" and context.cache.device_kind != "cpu"


def _encode_texts(context: RunContext, texts: dict[Path, str]) -> None:
    model, placement = context.model, context.placement
    names = context.reporter.track("load text encoders", model.layout.family.text_parts)
    if stands_in := _stands_in(context):  # Most CPUs are many times slower in half precision.
        parts = {name: model.load_mapped(name, torch.float32) for name in names}
    else:
        settings = (context.spec.model.text_quantization, placement.compute, placement.device)
        parts = {name: model.load_text_part(name, *settings) for name in names}
    pipeline = model.family.pipeline(**parts)
    takes_text = model.layout.family.takes_text  # If not, the entries are empty, and no work to report.
    for path in context.reporter.track("encode captions", list(texts)) if takes_text else texts:
        with no_warnings():  # Of captions that are cut short, which the scan has counted.
            encoded = model.family.encode_text(pipeline, texts[path])
        if stands_in:
            encoded = {name: tensor.to(placement.compute) for name, tensor in encoded.items()}
        _store(path, encoded, f"The caption {texts[path]!r}")


def _encode_images(context: RunContext, images: dict[Path, View]) -> None:
    model, placement = context.model, context.placement
    vae = model.load("vae", placement.image_encoder, placement.device)
    paths = sorted(images, key=lambda path: images[path].sample)
    storage, views = Storage(context.cache.folder), [images[path] for path in paths]
    framed = images_of(storage, views)
    conditioning = conditioning_of(storage, [view for view in views if view.sample.conditioning])
    for path, image in zip(context.reporter.track("encode images", paths), framed, strict=True):
        pixels = torch.from_numpy(pixels_of(image))[None].to(placement.device, placement.image_encoder)
        mean, std = model.family.encode_image(vae, pixels)
        entry = {"mean": mean[0], "std": std[0]}
        if images[path].sample.conditioning:
            entry["conditioning"] = torch.from_numpy(np.array(next(conditioning))).permute(2, 0, 1)
        _store(path, entry, str(images[path].sample.location))


def _store(path: Path, tensors: dict[str, torch.Tensor], source: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        fix = "Use --set precision=bf16 or fp32. If it already is, the model's encoder is damaged."
        raise refusal("ENCODING_NOT_FINITE", f"{source} encodes to values that are not finite.", fix)
    write_entry(path, tensors)


def _require_room(context: RunContext, texts: bool, images: Sequence[View], reserved_bytes: int) -> None:
    """Running out of memory beside the run could end the run, so look first."""
    if not texts and not images:
        return
    model = context.model
    encoders = count_weights(*map(model.skeleton, model.layout.family.text_encoders if texts else ()))
    text_bytes = encoders.bytes(context.placement.compute.itemsize, context.spec.model.text_quantization)
    pixels = max((math.prod(view.sample.bucket) for view in images), default=0)
    needed, free = (
        max(text_bytes, pixels * VAE_BYTES_PER_PIXEL) + SPARE_BYTES,
        free_memory(context.placement.device, reserved_bytes),
    )
    if needed > free:
        raise refusal("NO_ROOM", f"Encoding needs about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free.")
