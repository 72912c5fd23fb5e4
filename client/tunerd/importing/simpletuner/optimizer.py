"""Translates SimpleTuner's optimizer and its learning-rate schedule."""

import math

from tunerd.importing.equivalents import PRECISIONS, nearest_optimizer
from tunerd.importing.simpletuner.files import Config
from tunerd.importing.simpletuner.run import batch_size
from tunerd.importing.training import put_schedule
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings

# For each SimpleTuner optimizer: tunerd's name for it, and SimpleTuner's default weight decay.
OPTIMIZERS = {
    "adamw": ("adamw", 0.01),
    "torch-adamw": ("adamw", 0.01),
    "bnb-adamw": ("adamw", 0.01),
    "torch-adam": ("adamw", 0),
    "adamw_bf16": ("adamw-bf16", 0.01),
    "optimi-adamw": ("adamw-bf16", 0),
    "optimi-lion": ("lion", 0),
    "bnb-lion": ("lion", 0),
    "bnb-lion8bit": ("lion", 0),
    "ao-adamw8bit": ("adamw8bit-torchao", 0.01),
    "ao-adamw4bit": ("adamw4bit-torchao", 0.01),
    "adamw8bit": ("adamw8bit-bnb", 0.01),
    "bnb-adamw8bit": ("adamw8bit-bnb", 0.01),
    "bnb-adam8bit": ("adamw8bit-bnb", 0),
    "adafactor": ("adafactor", 0.01),
    "torch-adafactor": ("adafactor", 0),
    "adamw_schedulefree": ("adamw-schedule-free", 0.01),
    "adamw_schedulefree+aggressive": ("adamw-schedule-free", 0.001),
    "adamw_schedulefree+no_kahan": ("adamw-schedule-free", 0.001),
    "prodigy": ("prodigy", 0),
}


def translate_optimizer(flags: Settings, config: Config, *, clips_hard: bool) -> None:
    """With `clips_hard`, SimpleTuner limits the model's gradient norm to 0.01."""
    name = _optimizer(flags)
    _clipping(flags, clips_hard=clips_hard)
    _moments(flags, is_old=config.is_env_file)
    if name == "adamw-schedule-free":
        flags.note(NOT_NEEDED, "this optimizer has no schedule", "lr_scheduler")
        flags.copy({"lr_warmup_steps": "optimizer.warmup_steps"}, numbers=True)
    else:
        _schedule(flags)


def _optimizer(flags: Settings) -> str:
    """Returns tunerd's name for it."""
    name = flags.text("optimizer").lower() or "adamw_bf16"
    ours, decay = OPTIMIZERS.get(name) or nearest_optimizer(name)[:2]
    how = "whose second beta is 0.99 by default" if ours == "adamw-bf16" else ""
    if name in OPTIMIZERS:
        flags.put("optimizer.name", ours, "optimizer", how=how)
    else:
        flags.put("optimizer.name", ours)
        flags.note(UNSUPPORTED, f"{ours} is used instead", "optimizer")
    is_bf16 = flags.text("mixed_precision") == "bf16" and ours == "adamw-bf16"
    is_pure = is_bf16 and (name == "adamw_bf16" or flags.flag("pure_bf16"))
    precisions = PRECISIONS | {"bf16": "pure-bf16" if is_pure else "bf16", "false": "fp32"}
    flags.choose("mixed_precision", "precision", precisions, "choose bf16, fp16 or fp32")
    kind, text = (TRANSLATED, "precision") if is_pure else (NOT_NEEDED, "the trained weights stay fp32")
    flags.note(kind, text, "pure_bf16")
    scale = batch_size(flags) if flags.flag("lr_scale") else 1
    scale = math.sqrt(scale) if flags.flag("lr_scale_sqrt") else scale
    sources = ("learning_rate", "lr_scale", "lr_scale_sqrt") if scale > 1 else ("learning_rate",)
    flags.put("optimizer.learning_rate", flags.number("learning_rate") * scale, *sources)
    options = dict(each.strip().partition("=")[::2] for each in flags.text("optimizer_config").split(",") if each)
    if decay != 0.01 or "weight_decay" in options:
        source = "optimizer_config" if "weight_decay" in options else "optimizer"
        flags.put("optimizer.weight_decay", options.pop("weight_decay", decay), source)
    if options:
        flags.note(UNSUPPORTED, f"{', '.join(options)} cannot be set", "optimizer_config")
    return ours


def _clipping(flags: Settings, *, clips_hard: bool) -> None:
    if clips_hard and flags.number("max_grad_norm") > 0.01 and not flags.flag("i_know_what_i_am_doing"):
        flags.put("optimizer.max_grad_norm", 0.01, "max_grad_norm", how="which SimpleTuner forces to 0.01 here")
    else:
        flags.copy({"max_grad_norm": "optimizer.max_grad_norm"}, numbers=True)
    if flags.text("grad_clip_method") == "value" and flags.number("max_grad_norm"):
        why = "the gradient's norm is clipped, not each of its values"
        flags.note(UNSUPPORTED, why, "grad_clip_method", with_defaults=True)


def _moments(flags: Settings, *, is_old: bool) -> None:
    """Older SimpleTuner versions, which use an env file, read the adam_ flags."""
    betas = ("adam_beta1", "adam_beta2") if is_old else ("optimizer_beta1", "optimizer_beta2")
    if any(map(flags.text, betas)):
        flags.put("optimizer.betas", [flags.number(betas[0]) or 0.9, flags.number(betas[1]) or 0.999], *betas)
    if is_old:
        flags.copy({"adam_weight_decay": "optimizer.weight_decay"}, numbers=True)
        flags.note(UNSUPPORTED, "epsilon is always 1e-8", "adam_epsilon")


def _schedule(flags: Settings) -> None:
    name, warmup, steps = flags.text("lr_scheduler"), flags.number("lr_warmup_steps"), flags.number("max_train_steps")
    if name in ("sine", "cosine", "cosine_with_restarts", "polynomial"):
        if flags.number("lr_end") < flags.number("learning_rate"):
            flags.put("optimizer.min_learning_rate", flags.number("lr_end"), "lr_end")
        else:
            why = "lr_end is not below the learning rate, so the rate falls to 0"
            flags.note(UNSUPPORTED, why, "lr_end", with_defaults=True)
    if name in ("sine", "cosine", "cosine_with_restarts"):  # These use lr_warmup_steps as their period.
        restarts = name == "cosine_with_restarts"
        how = "the same wave, a quarter of a period later" if name == "cosine" else ""
        flags.put("optimizer.schedule", "cosine-with-restarts" if restarts else "sine", "lr_scheduler", how=how)
        if steps and warmup:
            cycles = max(1, round(steps / warmup / (1 if restarts else 2)))
            flags.put("optimizer.cycles", cycles, "lr_warmup_steps", how="since it sets this schedule's period")
        else:
            why = "SimpleTuner uses it as this schedule's period; set optimizer.cycles to the run's number of periods"
            flags.note(UNSUPPORTED, why, "lr_warmup_steps", with_defaults=True)
        return
    names = {"constant_with_warmup": "constant"} | {each: each for each in ("constant", "linear", "polynomial")}
    put_schedule(flags, "lr_scheduler", names)
    flags.copy({"lr_warmup_steps": "optimizer.warmup_steps"} if name != "constant" else {}, numbers=True)
    flags.copy({"lr_power": "optimizer.power"} if name == "polynomial" else {}, numbers=True)
