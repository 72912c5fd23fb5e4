"""Fills the cache. Each entry is encoded alone, so that its bits never depend on its neighbours."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from tunerd_proto.internal.job_pb2 import Encode
from tunerd_trainer.context import RunContext
from tunerd_trainer.data.cache import sound_bytes, write_entry
from tunerd_trainer.data.images import decode, pixels_for
from tunerd_trainer.data.manifest import Sample
from tunerd_trainer.journal import spans, total_steps
from tunerd_trainer.machine import free_memory, release_memory
from tunerd_trainer.models.quantization import count_weights
from tunerd_trainer.problems import refusal

# Peak activations of a 128-channel VAE encoder in fp32: about eight maps at full resolution.
VAE_BYTES_PER_PIXEL = 8 * 128 * 4
# For the process's own CUDA context, the text encoders' activations, and growth in the training process.
SPARE_BYTES = 3 * 2**30


@torch.no_grad()
def encode(context: RunContext, wanted: Encode, *, reserved_bytes: int = 0) -> None:
    """Encodes what the cache lacks. The text encoders and the VAE are loaded in turn, and freed."""
    cache, kind = context.cache, context.placement.device.type
    is_present = sound_bytes if wanted.verify else Path.exists
    samples = (
        [*_reached_samples(context, wanted.from_step), *context.held_out()] if wanted.HasField("from_step") else []
    )
    captions = [*(sample.caption for sample in samples), ""] if samples else []
    texts = {cache.text(caption): caption for caption in captions}
    texts |= {cache.text(text, kind): text for text in (*wanted.prompts, "") if not sound_bytes(cache.prompt(text))}
    texts = {path: text for path, text in texts.items() if not is_present(path)}
    images = {path: sample for sample in samples if not is_present(path := cache.latent(sample))}
    if reserved_bytes:
        _require_room(context, bool(texts), list(images.values()), reserved_bytes)
    if texts:
        _encode_texts(context, texts)
        release_memory(context.placement.device)
    if images:
        _encode_images(context, images)
        release_memory(context.placement.device)


def _reached_samples(context: RunContext, from_step: int) -> list[Sample]:
    """The samples that the journal will reach once `from_step` steps are done."""
    return [
        sample
        for change, steps in spans(context.recipe.journal, from_step, total_steps(context.recipe))
        if steps
        for sample in context.plan(change.revision).reached(range(steps.start - change.step, steps.stop - change.step))
    ]


def _encode_texts(context: RunContext, texts: dict[Path, str]) -> None:
    model, placement = context.model, context.placement
    names = context.reporter.track("load text encoders", model.layout.family.text_parts)
    settings = (context.spec.model.text_quantization, placement.compute, placement.device)
    pipeline = model.pipeline(**{name: model.load_text_part(name, *settings) for name in names})
    for path in context.reporter.track("encode captions", list(texts)):
        _store(path, model.family.encode_text(pipeline, texts[path]), f"The caption {texts[path]!r}")


def _encode_images(context: RunContext, images: dict[Path, Sample]) -> None:
    model, placement = context.model, context.placement
    vae = model.load("vae", placement.image_encoder, placement.device)
    for path in context.reporter.track("encode images", list(images)):
        sample = images[path]
        pixels = torch.from_numpy(pixels_for(decode(_read_unchanged(sample)), sample.bucket))
        mean, std = model.family.encode_image(vae, pixels[None].to(placement.device, placement.image_encoder))
        _store(path, {"mean": mean[0], "std": std[0]}, sample.path)


def _store(path: Path, tensors: dict[str, torch.Tensor], source: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        fix = "Use --set precision=bf16 or fp32. If it already is, the model's encoder is damaged."
        raise refusal("ENCODING_NOT_FINITE", f"{source} encodes to values that are not finite.", fix)
    write_entry(path, tensors)


def _read_unchanged(sample: Sample) -> bytes:
    try:
        data = Path(sample.path).read_bytes()
    except OSError:
        data = b""
    if hashlib.sha256(data).hexdigest() != sample.sha256:
        reason = f"{sample.path} must be encoded, but has changed or gone since it was scanned."
        raise refusal("SOURCE_CHANGED", reason, "Put the file back, or start a new run.")
    return data


def _require_room(context: RunContext, texts: bool, images: Sequence[Sample], reserved_bytes: int) -> None:
    """Running out of memory beside the run could end the run, so look first."""
    if not texts and not images:
        return
    model = context.model
    encoders = count_weights(*map(model.skeleton, model.layout.family.text_encoders if texts else ()))
    text_bytes = encoders.bytes(context.placement.compute.itemsize, context.spec.model.text_quantization)
    pixels = max((sample.bucket.width * sample.bucket.height for sample in images), default=0)
    needed, free = (
        max(text_bytes, pixels * VAE_BYTES_PER_PIXEL) + SPARE_BYTES,
        free_memory(context.placement.device, reserved_bytes),
    )
    if needed > free:
        raise refusal("NO_ROOM", f"Encoding needs about {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free.")
