"""Caches the probes and dry runs that passed, keyed by everything that could change their outcome."""

from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from tunerd_proto.internal import DryRun, Recipe
from tunerd_proto.v1 import Device, Machine, RunSpec
from tunerd_trainer.core.buckets import buckets_in, generated_shapes
from tunerd_trainer.core.choices import offloaded_blocks
from tunerd_trainer.core.files import key_of
from tunerd_trainer.core.text_settings import encodes_captions_live
from tunerd_trainer.handshake.memory_sizes import generates_images, host_memory_for
from tunerd_trainer.models.layout import LORA_ALIASES
from tunerd_trainer.models.pinning import layout_of, path_in
from tunerd_trainer.spec.defaults import device_for

# Increment this when a change to the probe or the dry run could give the same spec another result.
VERSION = 12


def probe_cache_file(cache: Path, spec: RunSpec, device: Device, machine: Machine) -> Path:
    """The file exists if this probe has passed."""
    return cache / "probes" / _key(spec, device, machine, spec.tf32, spec.deterministic, machine.compiler)


def dry_run_cache_file(cache: Path, recipe: Recipe, machine: Machine) -> Path:
    spec, layout = recipe.spec, layout_of(recipe.model)
    sizes = (spec.batch_size, spec.microbatch_size, spec.model.max_text_tokens, spec.model.clip_skip)
    plan = (spec.gradient_checkpointing, spec.processes, spec.sharding, encodes_captions_live(spec))
    prompted = (generates_images(spec), any(dataset.generate for dataset in spec.datasets))
    shapes = (buckets_in(spec, layout.canvas), generated_shapes(spec, layout.canvas), prompted, spec.model.vae_tiling)
    lora_files = [path_in(recipe.model, name) for name in layout.files_of(*LORA_ALIASES)]
    versions = [(path, path.stat().st_ctime_ns) for path in lora_files if path.exists()]
    references = (layout.largest_references(spec), layout.largest_validation_references(spec))
    adapter = (spec.lora.rank, spec.lora.factor, list(spec.lora.targets), spec.lora.text_encoders)
    trained = (adapter, bool(spec.lora.dropout), versions, bool(spec.ema.decay))
    model = (layout.index, layout.configs, recipe.model.denoiser_numbers, layout.denoisers, trained)
    offload = spec.model.offload and (host_memory_for(spec, machine), offloaded_blocks(spec.model), spec.compile)
    device, speed = device_for(spec, machine) or Device(), (spec.tf32, machine.threads, offload)
    return cache / "dry-runs" / _key(spec, device, machine, sizes, plan, shapes, references, model, speed)


def read_dry_run(file: Path) -> DryRun | None:
    with suppress(OSError, DecodeError):
        plan = DryRun.FromString(file.read_bytes())
        return plan if plan.HasField("estimate") else None
    return None


def _key(spec: RunSpec, device: Device, machine: Machine, *more: object) -> str:
    packing = (spec.model.quantization, spec.model.text_quantization, spec.model.offload)
    settings = (spec.method, spec.precision, spec.optimizer.name, spec.compile == "always", packing)
    hardware = (device.kind, device.name, device.memory_bytes, sorted(machine.libraries.items()))
    return key_of(VERSION, settings, hardware, *more)
