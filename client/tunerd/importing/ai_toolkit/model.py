"""Translates ai-toolkit's `model` section."""

import re

from tunerd.importing.ai_toolkit.architectures import ARCHITECTURES, FLUX_BLOCKS, SWITCHES, UNKNOWN, Architecture
from tunerd.importing.ai_toolkit.job_file import Job
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings
from tunerd.importing.weights import put_offload, quantize

QUANTIZATIONS = {
    "qfloat8": "fp8-quanto",
    "qint8": "int8-quanto",
    "qint4": "int4-quanto",
    "float8": "fp8-torchao",
    "int8": "int8-torchao",
}
CHROMA, CHROMA_HD = "lodestones/Chroma", "lodestones/Chroma1-HD"


def translate_model(settings: Settings, job: Job) -> Architecture:
    switch = next((name for name in SWITCHES if settings.flag(f"model.{name}")), "")
    arch = settings.text("model.arch").partition(":")[0] or SWITCHES.get(switch, "sd1")
    source = "model.arch" if settings.text("model.arch") else f"model.{switch}"
    architecture = ARCHITECTURES.get(arch, UNKNOWN)
    if architecture is UNKNOWN:
        settings.lose(source, "this family cannot be imported", "model.path")
    else:
        settings.note(NOT_NEEDED, "the family is read from the model", source)
    _files(settings, job, architecture)
    _memory(settings, architecture)
    if architecture.blocks is FLUX_BLOCKS and settings.flag(name := "train.bypass_guidance_embedding"):
        settings.note(UNSUPPORTED, "the guidance embedder stays on, and is given model.embedded_guidance", name)
    return architecture


def _files(settings: Settings, job: Job, architecture: Architecture) -> None:
    if not (path := settings.text(name := "model.name_or_path")):
        settings.lose(name, "the job names no model", "model.path")
    elif version := re.fullmatch(rf"{CHROMA}/(v\d+)", path):
        settings.put("model.path", f"{CHROMA}/chroma-unlocked-{version[1]}.safetensors", name)
    elif path == CHROMA:
        settings.put("model.path", CHROMA_HD)
        why = f"ai-toolkit takes this repository's newest file; {CHROMA_HD} is trained instead, unless you name a file"
        settings.note(UNSUPPORTED, why, name)
    else:
        job.places.put_weights(settings, name, "model.path")
    extras = settings.text("model.extras_name_or_path")
    if extras not in ("", path) and path.endswith(".safetensors"):
        job.places.put_weights(settings, "model.extras_name_or_path", "model.pipeline")
    elif extras not in ("", path):
        why = "model.path must be a whole pipeline, or the denoiser as one .safetensors file with model.pipeline"
        settings.note(UNSUPPORTED, why, "model.extras_name_or_path")
    elif path.endswith(".safetensors") and architecture.pipeline:
        settings.put("model.pipeline", architecture.pipeline, "model.arch")
    job.places.put_weights(settings, "model.vae_path", "model.vae")
    if (assistant := settings.text(name := "model.assistant_lora_path")).endswith(".safetensors"):
        job.places.put_weights(settings, name, "model.assistant_lora")
    elif assistant:
        folder = job.places.find(settings, name) or assistant
        settings.put("model.assistant_lora", f"{folder}/pytorch_lora_weights.safetensors", name)
    for name in filter(settings.text, ("model.lora_path", "model.unet_path")):
        settings.lose(name, "it changes the base model, so save the changed model and train that", "model.path")


def _memory(settings: Settings, architecture: Architecture) -> None:
    denoiser = settings.flag("model.quantize")
    text = settings.flag("model.quantize_te") if settings.text("model.quantize_te") else denoiser
    for is_on, suffix, key in ((denoiser, "", "model.quantization"), (text, "_te", "model.text_quantization")):
        if is_on and architecture.shift:  # ai-toolkit quantizes only its flow-matching models.
            qtype, _, adapter = settings.text(name := f"model.qtype{suffix}").partition("|")
            quantize(settings, name, key, qtype, QUANTIZATIONS)
            settings.note(TRANSLATED, key, f"model.quantize{suffix}")
            if adapter:
                settings.note(UNSUPPORTED, "its accuracy recovery adapter is not applied", name)
    put_offload(settings, filter(settings.flag, ("model.layer_offloading", "model.auto_memory")))
    if settings.flag("model.compile"):
        settings.put("compile", "always", "model.compile")
