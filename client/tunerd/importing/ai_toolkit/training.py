"""Translates ai-toolkit's `train` section: the run's length, the optimizer and the objective."""

import math

from tunerd.importing.ai_toolkit.architectures import Architecture
from tunerd.importing.training import put_gradient_checkpointing, put_optimizer, put_precision
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings

ACCUMULATION = "train.gradient_accumulation_steps"
SCHEDULE, SCHEDULE_OPTIONS = "train.lr_scheduler", "train.lr_scheduler_params"
WEIGHTED = ("train.linear_timesteps", "train.linear_timesteps2")


def translate_training(settings: Settings, architecture: Architecture) -> None:
    put_steps(settings, "train.steps", "steps")
    if settings.number(ACCUMULATION) < 0:
        settings.note(UNSUPPORTED, "a step is one batch; set batch_size to the number of images", ACCUMULATION)
    for name in filter(settings.text, ("config.training_seed", "training_seed")):
        settings.copy({name: "seed"}, numbers=True)
    put_precision(settings, "train.dtype")
    put_gradient_checkpointing(settings, "train.gradient_checkpointing")
    if settings.flag("train.ema_config.use_ema"):
        decay = "train.ema_config.ema_decay"
        settings.put("ema.decay", settings.number(decay), "train.ema_config.use_ema", decay)
    _schedule(settings, _optimizer(settings))
    if architecture.shift:
        _flow_times(settings, architecture)
    else:
        _diffusion_objective(settings)
    if settings.number("train.noise_offset"):
        settings.copy({"train.noise_offset": "objective.noise_offset"}, numbers=True)


def put_batch_size(settings: Settings, *, doubled: bool) -> None:
    names = ("train.batch_size", "train.gradient_accumulation", ACCUMULATION)
    size = math.prod(max(1, settings.number(name)) for name in names[1:]) * settings.number(names[0])
    how = "the batch times the accumulation steps" + (", doubled for the preserved samples" if doubled else "")
    settings.put("batch_size", 2 * size if doubled else size, *names, how=how)


def put_steps(settings: Settings, name: str, key: str) -> None:
    """Under `gradient_accumulation_steps`, ai-toolkit counts each batch as a step. tunerd counts optimizer steps."""
    batches = max(1, settings.number(ACCUMULATION))
    how = "divided by the accumulation steps" if batches > 1 else ""
    settings.put(key, math.ceil(settings.number(name) / batches), name, how=how)


def _optimizer(settings: Settings) -> float:
    """Returns the learning rate."""
    ours = put_optimizer(settings, "train.optimizer", "train.optimizer_params")
    source = "train.unet_lr" if settings.text("train.unet_lr") else "train.lr"
    rate = settings.number(source)
    if settings.text("train.optimizer").lower().startswith("automagic"):
        settings.note(UNSUPPORTED, "it is only where automagic's rate starts, so tunerd's default is used", source)
    elif ours == "prodigy" and rate < 0.1:
        settings.put("optimizer.learning_rate", rate := 1, source, how="which ai-toolkit raises to 1 for Prodigy")
    else:
        settings.put("optimizer.learning_rate", rate, source)
    settings.copy({"train.max_grad_norm": "optimizer.max_grad_norm"}, numbers=True)
    if betas := settings.get("train.optimizer_params.betas"):
        settings.put("optimizer.betas", betas, "train.optimizer_params.betas")
    return rate


def _schedule(settings: Settings, rate: float) -> None:
    name = settings.text(SCHEDULE)
    start, end = (f"{SCHEDULE_OPTIONS}.{each}_factor" for each in ("start", "end"))
    if name in ("constant", "constant_with_warmup"):
        settings.put("optimizer.schedule", "constant", SCHEDULE)
        if name == "constant_with_warmup":
            put_steps(settings, f"{SCHEDULE_OPTIONS}.num_warmup_steps", "optimizer.warmup_steps")
    elif name in ("cosine", "cosine_with_restarts"):
        settings.put("optimizer.schedule", "cosine", SCHEDULE, how="since its one period is the whole run")
        settings.copy({f"{SCHEDULE_OPTIONS}.eta_min": "optimizer.min_learning_rate"}, numbers=True)
    elif name == "linear" and settings.number(start) == 1 and settings.number(end) < 1:
        settings.put("optimizer.schedule", "linear", SCHEDULE, start)
        settings.put("optimizer.min_learning_rate", rate * settings.number(end), end)
    else:  # By default, ai-toolkit's `linear` rises from a third of the rate.
        settings.note(UNSUPPORTED, "the rate is constant instead", SCHEDULE)


def _flow_times(settings: Settings, architecture: Architecture) -> None:
    name, switches = "train.timestep_type", list(filter(settings.flag, WEIGHTED))
    kind = "linear" if switches else settings.text(name)
    settings.put("objective.time_sampling", "logit-normal" if kind == "sigmoid" else "uniform")
    settings.put("objective.shift", architecture.shift if kind in ("shift", "flux_shift") else 1)
    settings.note(UNSUPPORTED, "times are uniform, and the loss is not weighted by them", *switches)
    if kind in ("sigmoid", "linear", "shift", "flux_shift"):
        settings.note(TRANSLATED, "objective.time_sampling and objective.shift", name, with_defaults=not switches)
    else:
        settings.note(UNSUPPORTED, "times are uniform, and the loss is not weighted by them", name)
    settings.note(NOT_NEEDED, "no effect on flow matching", "train.min_snr_gamma", "train.snr_gamma")


def _diffusion_objective(settings: Settings) -> None:
    if settings.flag("model.is_v_pred"):
        settings.put("objective.prediction", "v", "model.is_v_pred")
    if settings.number("train.min_snr_gamma"):
        settings.copy({"train.min_snr_gamma": "objective.min_snr_gamma"}, numbers=True)
    settings.note(NOT_NEEDED, "no effect on a diffusion model", "train.timestep_type", *WEIGHTED)
