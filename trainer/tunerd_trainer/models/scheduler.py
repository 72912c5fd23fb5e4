"""Adapts a scheduler's config to the objective that the model is trained with."""

from typing import Any

from tunerd_proto.v1 import ObjectiveSpec
from tunerd_trainer.models.family_facts import Config

PREDICTIONS = {"epsilon": "epsilon", "v": "v_prediction", "sample": "sample"}  # From the spec's names to diffusers'.
# These can start from pure noise. Stable Diffusion's usual PNDMScheduler cannot.
ZERO_SNR_SCHEDULERS = tuple(
    f"{name}Scheduler"
    for name in ("DDIM", "DDPM", "DPMSolverMultistep", "EulerDiscrete", "EulerAncestralDiscrete", "UniPCMultistep")
)


def trained_schedule(config: Config, objective: ObjectiveSpec) -> dict[str, Any]:
    schedule = {name: value for name, value in config.items() if name != "_use_default_values"}
    if objective.prediction:
        schedule["prediction_type"] = PREDICTIONS[objective.prediction]
    if objective.zero_terminal_snr != config.get("rescale_betas_zero_snr", False) and objective.prediction:
        schedule["rescale_betas_zero_snr"] = objective.zero_terminal_snr
    return schedule


def sampling_schedule(config: Config, objective: ObjectiveSpec, spacing: str = "") -> dict[str, Any]:
    schedule = trained_schedule(config, objective)
    if objective.zero_terminal_snr:
        schedule["timestep_spacing"] = "trailing"  # The other spacings never visit the last timestep.
    if spacing and objective.prediction:
        schedule["timestep_spacing"] = spacing
    needs_zero_snr_scheduler = objective.zero_terminal_snr or objective.prediction == "sample"
    if needs_zero_snr_scheduler and schedule.get("_class_name") not in ZERO_SNR_SCHEDULERS:
        kept = ("num_train", "beta_", "trained_betas", "prediction_type", "rescale_")
        kept_spacing = ("timestep_spacing", "steps_offset", "set_alpha_to_one")
        schedule = {name: value for name, value in schedule.items() if name.startswith(kept + kept_spacing)}
        schedule |= {"_class_name": "DDIMScheduler", "clip_sample": False}
    if schedule.get("variance_type") in ("learned", "learned_range"):  # The loss does not train the variance.
        schedule["variance_type"] = "fixed_small"
    return schedule
