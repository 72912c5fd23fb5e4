"""Translates what kohya's scripts predict, at which timesteps, and with which loss."""

from tunerd.importing.training import put_loss
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, UNSUPPORTED, Settings


def translate_objective(flags: Settings, family: str) -> None:
    if family in ("sd3", "flux", "chroma"):
        ignored = ("min_snr_gamma", "noise_offset", "zero_terminal_snr", "debiased_estimation_loss")
        flags.note(NOT_NEEDED, "kohya ignores it for flow matching", *ignored)
        (_sd3_times if family == "sd3" else _flux_times)(flags)
    else:
        _diffusion(flags)
    flags.fixed({"max_timestep": 1000})
    if put_loss(flags):
        delta = flags.number("huber_c") * flags.number("huber_scale")
        flags.put("objective.huber_delta", delta, "huber_c", "huber_scale")


def _diffusion(flags: Settings) -> None:
    if flags.flag("v_parameterization"):
        flags.put("objective.prediction", "v", "v_parameterization")
        if flags.flag("zero_terminal_snr"):
            flags.put("objective.zero_terminal_snr", True, "zero_terminal_snr")
    for name in filter(flags.number, ("min_snr_gamma", "noise_offset")):
        flags.put(f"objective.{name}", flags.number(name), name)


def _sd3_times(flags: Settings) -> None:
    flags.put("objective.shift", flags.number("training_shift"), "training_shift")
    _weighted_times(flags, sign=1)


def _flux_times(flags: Settings) -> None:
    flags.fixed({"model_prediction_type": "raw"})
    sampling = flags.text("timestep_sampling")
    if sampling in ("sigma", "shift"):
        flags.put("objective.shift", flags.number("discrete_flow_shift"), "discrete_flow_shift", "timestep_sampling")
    else:
        shifts = {"uniform": 1, "sigmoid": 1, "flux_shift": "resolution"}
        flags.choose("timestep_sampling", "objective.shift", shifts, "the model's own shift is used")
    if sampling == "sigma":
        _weighted_times(flags, sign=-1)  # The sample indexes the scheduler's timesteps, which start at pure noise.
    elif sampling == "uniform":
        flags.put("objective.time_sampling", "uniform")
    else:
        flags.put("objective.time_sampling", "logit-normal")
        flags.copy({"sigmoid_scale": "objective.logit_std"}, numbers=True)


def _weighted_times(flags: Settings, sign: int) -> None:
    if (scheme := flags.text("weighting_scheme")) == "logit_normal":
        flags.put("objective.time_sampling", "logit-normal", "weighting_scheme")
        flags.put("objective.logit_mean", sign * flags.number("logit_mean"), "logit_mean")
        flags.copy({"logit_std": "objective.logit_std"}, numbers=True)
        return
    flags.put("objective.time_sampling", "uniform")
    is_plain = scheme in ("uniform", "none")
    kind, text = (
        (TRANSLATED, "objective.time_sampling") if is_plain else (UNSUPPORTED, "times are uniform and unweighted")
    )
    flags.note(kind, text, "weighting_scheme")
