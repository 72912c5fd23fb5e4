"""Translates SimpleTuner's prediction type, timesteps and loss."""

from tunerd.importing.simpletuner.files import Config
from tunerd.importing.simpletuner.model import Model
from tunerd.importing.simpletuner.versions import OLD, Version
from tunerd.importing.training import put_loss
from tunerd.importing.translation import NOT_NEEDED, Settings


def translate_objective(flags: Settings, config: Config, version: Version, model: Model) -> None:
    if model.family.is_flow:  # The versions before 1.0, which used env files, had no shift.
        _flow_objective(flags, default_shift=1 if config.is_env_file and version is OLD else 3)
    else:
        _diffusion_objective(flags)
    if put_loss(flags):
        flags.copy({"huber_c": "objective.huber_delta"}, numbers=True)


def _flow_objective(flags: Settings, default_shift: int) -> None:
    ignored = ("snr_gamma", "prediction_type", "rescale_betas_zero_snr", "offset_noise", "timestep_bias_strategy")
    flags.note(NOT_NEEDED, "SimpleTuner ignores it for flow matching", *ignored)
    is_automatic = flags.flag("flow_schedule_auto_shift") and not flags.number("flow_schedule_shift")
    fixed = flags.number("flow_schedule_shift") or 1 if flags.text("flow_schedule_shift") else default_shift
    shift = "resolution" if is_automatic else fixed
    flags.put("objective.shift", shift, "flow_schedule_shift", "flow_schedule_auto_shift")
    if flags.flag("flow_use_uniform_schedule"):
        flags.put("objective.time_sampling", "uniform", "flow_use_uniform_schedule")
    else:
        flags.copy({"flow_sigmoid_scale": "objective.logit_std"}, numbers=True)


def _diffusion_objective(flags: Settings) -> None:
    predictions = {"epsilon": "epsilon", "v_prediction": "v", "sample": "sample"}
    flags.choose("prediction_type", "objective.prediction", predictions, "choose epsilon, v or sample")
    if flags.flag("rescale_betas_zero_snr"):
        flags.put("objective.zero_terminal_snr", True, "rescale_betas_zero_snr")
    flags.copy({"snr_gamma": "objective.min_snr_gamma"} if flags.number("snr_gamma") else {}, numbers=True)
    if flags.flag("offset_noise"):
        flags.put("objective.noise_offset", flags.number("noise_offset"), "offset_noise", "noise_offset")
        flags.copy({"noise_offset_probability": "objective.noise_offset_probability"}, numbers=True)
    if (strategy := flags.text("timestep_bias_strategy")) not in ("", "none"):
        flags.put("objective.timestep_bias.strategy", strategy, "timestep_bias_strategy")
        names = ("multiplier", "begin", "end") if strategy == "range" else ("multiplier", "portion")
        flags.copy({f"timestep_bias_{name}": f"objective.timestep_bias.{name}" for name in names}, numbers=True)
