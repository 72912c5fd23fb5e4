"""How a clean latent becomes the denoiser's input and target. All on the CPU, one sample at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol

import numpy as np
from diffusers import DDPMScheduler
from numpy.typing import NDArray

from tunerd_proto.v1 import ObjectiveSpec, TimestepBiasSpec
from tunerd_trainer.models.family_facts import Config, Expert, Flow
from tunerd_trainer.models.scheduler import trained_schedule

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Example:
    noisy: Array
    timestep: float
    target: Array
    weight: float = 1  # Multiplies this example's loss.
    expert: str = ""  # In a model with two denoisers, the part that serves this timestep.


class Objective(Protocol):
    def add_noise(self, clean: Array, noise: Array, quantile: float) -> Example:
        """`quantile`, between 0 and 1, picks the timestep from the objective's own distribution."""


def with_offset(noise: Array, spec: ObjectiveSpec, random: np.random.Generator) -> Array:
    if random.random() >= spec.noise_offset_probability:
        return noise
    return noise + spec.noise_offset * random.standard_normal((len(noise), *[1] * (noise.ndim - 1)), np.float32)


def shifted(time: float, shift: float) -> float:
    return shift * time / (1 + (shift - 1) * time)


class FlowMatching:
    """Rectified flow. By default, timesteps are logit-normal and shifted as in the model's own sampler."""

    def __init__(
        self, scheduler: Config, spec: ObjectiveSpec, flow: Flow, token_side: int, experts: Sequence[Expert] = ()
    ) -> None:
        """With `experts`, which are those in training, only the times that they serve are sampled."""
        self._scheduler, self._spec, self._flow, self._token_side = scheduler, spec, flow, token_side
        self._experts = experts

    def add_noise(self, clean: Array, noise: Array, quantile: float) -> Example:
        if len(experts := self._experts) == 1:
            low, high = (self._quantile_of(each, *clean.shape[-2:]) for each in (experts[0].low, experts[0].high))
            time = min(
                max(self.time(low + quantile * (high - low), *clean.shape[-2:]), experts[0].low), experts[0].high
            )
        else:
            time = self.time(quantile, *clean.shape[-2:])
        expert = next((each.part for each in experts if time >= each.low), "")
        timestep = time * self._scheduler.get("num_train_timesteps", 1000)
        target = clean - noise if self._flow.predicts_clean_minus_noise else noise - clean
        return Example((1 - time) * clean + time * noise, timestep, target, expert=expert)

    def time(self, quantile: float, height: int, width: int) -> float:
        spec, uniform_share = self._spec, 0 if self._spec.time_sampling else self._flow.uniform_share
        if quantile < uniform_share:
            return quantile / uniform_share
        time = quantile = (quantile - uniform_share) / (1 - uniform_share)
        if spec.time_sampling != "uniform":
            logit = NormalDist(spec.logit_mean, spec.logit_std or 1).inv_cdf(min(max(quantile, 1e-12), 1 - 1e-12))
            time = 1 / (1 + math.exp(-logit))
        return shifted(time, self._shift(height, width))

    def _quantile_of(self, time: float, height: int, width: int) -> float:
        """The inverse of `time`, for a family with no `uniform_share`."""
        spec, plain = self._spec, shifted(time, 1 / self._shift(height, width))
        if time in (0, 1):
            return time
        if spec.time_sampling == "uniform":
            return plain
        return NormalDist(spec.logit_mean, spec.logit_std or 1).cdf(math.log(plain / (1 - plain)))

    def _shift(self, height: int, width: int) -> float:
        if self._spec.shift not in ("", "resolution"):
            return float(self._spec.shift)
        if self._flow.shift:
            return self._flow.shift(height, width)
        config = self._scheduler
        if not config.get("use_dynamic_shifting") and self._spec.shift != "resolution":
            return float(config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0))
        few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return math.exp(low + (high - low) * (height * width / self._token_side**2 - few) / (many - few))


class Diffusion:
    """DDPM, predicting the noise, v or the clean sample."""

    def __init__(self, scheduler: Config, spec: ObjectiveSpec) -> None:
        schedule = DDPMScheduler.from_config(trained_schedule(scheduler, spec))
        self._alphas_cumprod: list[float] = schedule.alphas_cumprod.tolist()
        self._prediction: str = schedule.config.prediction_type
        self._gamma = spec.min_snr_gamma
        self._cumulative = np.cumsum(_timestep_weights(len(self._alphas_cumprod), spec.timestep_bias))

    def add_noise(self, clean: Array, noise: Array, quantile: float) -> Example:
        timestep = int(np.searchsorted(self._cumulative[:-1], quantile * self._cumulative[-1], side="right"))
        signal = self._alphas_cumprod[timestep]
        alpha, sigma, snr = math.sqrt(signal), math.sqrt(1 - signal), signal / (1 - signal)
        # Each target, with the weight that its MSE implicitly puts on an error in the clean sample (for min-SNR).
        target, weight = {
            "epsilon": (noise, snr),
            "v_prediction": (alpha * noise - sigma * clean, snr + 1),
            "sample": (clean, 1),
        }[self._prediction]
        weight = min(snr, self._gamma) / weight if self._gamma else 1
        return Example(alpha * clean + sigma * noise, timestep, target, weight)


def _timestep_weights(timesteps: int, bias: TimestepBiasSpec) -> NDArray[np.float64]:
    count, weights = int(bias.portion * timesteps), np.ones(timesteps)
    spans = {"earlier": (0, count), "later": (timesteps - count, timesteps), "range": (bias.begin, bias.end)}
    weights[slice(*spans.get(bias.strategy, (0, 0)))] = bias.multiplier
    return weights
