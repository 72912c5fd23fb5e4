"""Translates the length of kohya's run, its optimizer and its schedule."""

import math
import re
from typing import NamedTuple

from tunerd.importing.equivalents import SCHEDULES
from tunerd.importing.kohya.datasets import Data
from tunerd.importing.kohya.model import Script
from tunerd.importing.kohya.network import adapts_text, text_rates
from tunerd.importing.training import (
    put_gradient_checkpointing,
    put_optimizer,
    put_precision,
    put_schedule,
    put_warmup_share,
)
from tunerd.importing.translation import NOT_NEEDED, UNSUPPORTED, Settings


class Length(NamedTuple):
    """In optimizer steps. Either is 0 if it depends on images that could not be counted."""

    run: int
    epoch: int


def translate_length(flags: Settings, data: Data) -> Length:
    processes = max(1, flags.number("num_processes"))
    size = max(1, data.shared.get("batch_size", 1)) * max(1, flags.number("gradient_accumulation_steps")) * processes
    how = "the product of the batch, the accumulation steps and the processes"
    flags.put("batch_size", size, "gradient_accumulation_steps", how=how)
    if processes > 1:
        flags.put("processes", processes, "num_processes")
    flags.fixed({"num_machines": 1})
    flags.copy({"seed": "seed"}, numbers=True)
    epoch, epochs = math.ceil(data.samples / size), flags.number("max_train_epochs")
    if not epochs:
        flags.copy({"max_train_steps": "steps"}, numbers=True)
        return Length(round(flags.number("max_train_steps")), epoch)
    flags.note(NOT_NEEDED, "max_train_epochs overrides it", "max_train_steps")
    if data.has_class_images and epoch:
        flags.put("steps", epochs * epoch, "max_train_epochs", how="since an epoch here would use every class image")
    else:
        flags.put("epochs", epochs, "max_train_epochs")
        if data.has_class_images:
            flags.note(UNSUPPORTED, "an epoch here uses every class image, and may be longer", "max_train_epochs")
    return Length(round(epochs * epoch), epoch)


def translate_optimizer(flags: Settings, script: Script, length: Length) -> None:
    switches = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}
    source = next(filter(flags.flag, switches), "optimizer_type")
    put_precision(flags, "mixed_precision")
    bf16_weights = "full_bf16" if flags.flag("full_bf16") else ""
    ours = put_optimizer(flags, source, "optimizer_args", theirs=switches.get(source, ""), bf16_weights=bf16_weights)
    flags.copy({"max_grad_norm": "optimizer.max_grad_norm"}, numbers=True)
    if betas := re.findall(r"[^\s,()\[\]]+", flags.text("optimizer_args.betas")):
        flags.put("optimizer.betas", betas, "optimizer_args.betas")
    if ours == "adafactor" and flags.flag("optimizer_args.relative_step"):
        why = "with relative_step kohya ignores the rate, so tunerd's default is used"
        flags.note(UNSUPPORTED, why, "learning_rate", "unet_lr", "text_encoder_lr", with_defaults=True)
    else:
        _rates(flags, script)
    if ours == "adamw-schedule-free":
        flags.copy({"optimizer_args.warmup_steps": "optimizer.warmup_steps"}, numbers=True)
    else:
        _schedule(flags, length)
    put_gradient_checkpointing(flags)
    if flags.flag("torch_compile"):
        flags.put("compile", "always", "torch_compile")


def _rates(flags: Settings, script: Script) -> None:
    own = {"network": "unet_lr", "controlnet": "control_net_lr" if script.family != "sd" else ""}.get(script.trains, "")
    name = own if flags.text(own) else "learning_rate"
    if not flags.number(name):
        flags.lose(name, "tunerd cannot train the text encoders without the denoiser", "optimizer.learning_rate")
    else:
        flags.copy({name: "optimizer.learning_rate"}, numbers=True)
    if adapts_text(flags, script):
        source = "text_encoder_lr" if text_rates(flags) else "learning_rate"
        rate = next(iter(text_rates(flags)), flags.number("learning_rate"))
        flags.put("lora.text_learning_rate", rate, source)


def _schedule(flags: Settings, length: Length) -> None:
    if custom := flags.text("lr_scheduler_type"):
        is_cosine = custom.endswith("CosineAnnealingLR")
        flags.put("optimizer.schedule", "cosine" if is_cosine else "constant")
        instead = "one cosine spans the whole run" if is_cosine else "the rate is constant"
        flags.note(UNSUPPORTED, f"{instead} instead", "lr_scheduler_type")
        return
    name = flags.text("lr_scheduler")
    schedules = SCHEDULES | {"cosine_with_min_lr": "cosine"}
    put_schedule(flags, "lr_scheduler", schedules)
    flags.copy({"lr_scheduler_num_cycles": "optimizer.cycles"} if name == "cosine_with_restarts" else {}, numbers=True)
    flags.copy({"lr_scheduler_power": "optimizer.power"} if name == "polynomial" else {}, numbers=True)
    if name == "cosine_with_min_lr":
        least = flags.number("lr_scheduler_min_lr_ratio") * (flags.number("unet_lr") or flags.number("learning_rate"))
        flags.put("optimizer.min_learning_rate", least, "lr_scheduler_min_lr_ratio")
        flags.fixed({"lr_scheduler_num_cycles": 1})
    text = flags.text("lr_warmup_steps")
    warmup = flags.number_in("lr_warmup_steps", text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if warmup >= 1 and not text.endswith("%"):  # Each process advances kohya's schedule.
        flags.put("optimizer.warmup_steps", round(warmup / max(1, flags.number("num_processes"))), "lr_warmup_steps")
    elif warmup:
        put_warmup_share(flags, "lr_warmup_steps", warmup, length.run)
