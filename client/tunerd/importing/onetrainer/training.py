"""Translates OneTrainer's optimizer, schedule and objective."""

import math

from tunerd.importing.onetrainer.tables import SCHEDULES, Model
from tunerd.importing.training import put_optimizer, put_precision, put_schedule, put_warmup_share
from tunerd.importing.translation import NOT_NEEDED, UNSUPPORTED, Settings


def translate_optimizer(config: Settings, model: Model, steps: int) -> None:
    """`steps` is the run's length, or 0 if that is not known."""
    put_precision(config, "train_dtype")
    weights = "lora_weight_dtype" if config.text("training_method") == "LORA" else f"{model.denoiser}.weight_dtype"
    is_bf16 = config.text(weights) == config.text("train_dtype") == "BFLOAT_16"
    if not is_bf16 and config.text(weights) not in ("", "FLOAT_32", "NONE"):
        config.note(UNSUPPORTED, "the trained weights stay fp32", weights)
    ours = put_optimizer(config, "optimizer.optimizer", "optimizer", bf16_weights=weights if is_bf16 else "")
    if ours != "adafactor" and all(map(config.text, betas := ("optimizer.beta1", "optimizer.beta2"))):
        config.put("optimizer.betas", list(map(config.number, betas)), *betas)
    config.put("optimizer.max_grad_norm", config.number("clip_grad_norm"), "clip_grad_norm")
    rate = _rates(config, model)
    if ours != "adamw-schedule-free":
        _schedule(config, rate)
    warmup = config.number(name := "learning_rate_warmup_steps")
    if warmup > 1:  # OneTrainer counts batches, not optimizer steps.
        config.put("optimizer.warmup_steps", int(warmup / max(1, config.number("gradient_accumulation_steps"))), name)
    else:
        put_warmup_share(config, name, warmup, steps)


def _rates(config: Settings, model: Model) -> float:
    batch, accumulation = config.number("batch_size"), config.number("gradient_accumulation_steps")
    scales = {"BATCH": batch, "GRADIENT_ACCUMULATION": accumulation, "BOTH": batch * accumulation}
    scale = math.sqrt(max(1, scales.get(config.text("learning_rate_scaler").removeprefix("GLOBAL_"), 1)))

    def put(key: str, part: str) -> float:
        name = f"{part}.learning_rate" if config.text(f"{part}.learning_rate") else "learning_rate"
        config.put(key, config.number(name) * scale, name, "learning_rate_scaler")
        return config.number(name) * scale

    trained = [part for part in ("text_encoder", "text_encoder_2")[: model.clips] if config.flag(f"{part}.train")]
    if trained and config.text("training_method") == "LORA":
        put("lora.text_learning_rate", trained[0])
        if len({config.number(f"{part}.learning_rate") for part in trained}) > 1:
            config.note(UNSUPPORTED, "the text encoders share the first one's rate", "text_encoder_2.learning_rate")
    return put("optimizer.learning_rate", model.denoiser)


def _schedule(config: Settings, rate: float) -> None:
    put_schedule(config, "learning_rate_scheduler", SCHEDULES)
    if (name := config.text("learning_rate_scheduler")).endswith("RESTARTS"):
        how = "whose wave starts a quarter of a period earlier" if name == "COSINE_WITH_RESTARTS" else ""
        config.put(
            "optimizer.cycles", max(1, round(config.number("learning_rate_cycles"))), "learning_rate_cycles", how=how
        )
    if name != "CONSTANT" and (factor := config.number("learning_rate_min_factor")):
        config.put("optimizer.min_learning_rate", factor * rate, "learning_rate_min_factor")


def translate_objective(config: Settings, model: Model) -> None:
    if config.number("offset_noise_weight"):
        config.copy({"offset_noise_weight": "objective.noise_offset"}, numbers=True)
    if config.number("huber_strength") and not config.number("mse_strength"):
        config.put("objective.loss", "huber", "huber_strength", "mse_strength")
        config.copy({"huber_delta": "objective.huber_delta"}, numbers=True)
    else:
        config.fixed({"mse_strength": 1})
    config.fixed({"max_noising_strength": 1})
    if model.is_flow:
        _flow_times(config)
        config.fixed({"loss_weight_fn": "CONSTANT"})
        return
    config.fixed({"timestep_distribution": "UNIFORM", "timestep_shift": 1})
    if config.text("loss_weight_fn") == "MIN_SNR_GAMMA":
        config.put(
            "objective.min_snr_gamma", config.number("loss_weight_strength"), "loss_weight_fn", "loss_weight_strength"
        )
    else:
        config.fixed({"loss_weight_fn": "CONSTANT"})
    if config.flag(rescales := "rescale_noise_scheduler_to_zero_terminal_snr"):  # OneTrainer then predicts v.
        config.put("objective.zero_terminal_snr", True, rescales)
    if config.flag("force_v_prediction") or config.flag(rescales):
        config.put("objective.prediction", "v", "force_v_prediction")
    elif config.flag("force_epsilon_prediction"):
        config.put("objective.prediction", "epsilon", "force_epsilon_prediction")


def _flow_times(config: Settings) -> None:
    if config.flag("dynamic_timestep_shifting"):
        config.put("objective.shift", "resolution", "dynamic_timestep_shifting")
        config.note(NOT_NEEDED, "the shift is dynamic", "timestep_shift")
    else:
        config.put("objective.shift", config.number("timestep_shift"), "timestep_shift")
    samplings = {"uniform": "uniform", "logit_normal": "logit-normal"}
    config.choose("timestep_distribution", "objective.time_sampling", samplings, "the model's own distribution is used")
    if config.text("timestep_distribution") == "LOGIT_NORMAL":
        config.put("objective.logit_mean", config.number("noising_bias"), "noising_bias")
        config.put("objective.logit_std", config.number("noising_weight") + 1, "noising_weight")
