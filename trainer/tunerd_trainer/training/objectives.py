"""How a clean latent becomes the denoiser's input and target. All on the CPU, one sample at a time."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol

import numpy as np
from diffusers import DDPMScheduler
from numpy.typing import NDArray

from tunerd_trainer.families.catalog import Config

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Example:
    noisy: Array
    timestep: float
    target: Array


class Objective(Protocol):
    def corrupt(self, clean: Array, noise: Array, quantile: float) -> Example:
        """`quantile`, between 0 and 1, picks the timestep from the objective's own distribution."""


class FlowMatching:
    """Rectified flow, with logit-normal times shifted as the model's own sampler shifts them."""

    def __init__(self, scheduler: Config) -> None:
        self._scheduler = scheduler

    def corrupt(self, clean: Array, noise: Array, quantile: float) -> Example:
        sigma = 1 / (1 + math.exp(-NormalDist().inv_cdf(max(quantile, 1e-12)) - self._log_shift(clean)))
        timestep = sigma * self._scheduler.get("num_train_timesteps", 1000)
        return Example((1 - sigma) * clean + sigma * noise, timestep, noise - clean)

    def _log_shift(self, clean: Array) -> float:
        config = self._scheduler
        if not config.get("use_dynamic_shifting"):
            return math.log(config.get("shift", 1.0))
        patches = clean.shape[-2] * clean.shape[-1] / 4
        few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return float(low + (high - low) * (patches - few) / (many - few))


class Diffusion:
    """DDPM at uniform timesteps, predicting what the scheduler's config says: the noise, v or the clean sample."""

    def __init__(self, scheduler: Config) -> None:
        schedule = DDPMScheduler.from_config(dict(scheduler))
        self._signal_shares: list[float] = schedule.alphas_cumprod.tolist()
        self._prediction: str = schedule.config.prediction_type

    def corrupt(self, clean: Array, noise: Array, quantile: float) -> Example:
        timestep = int(quantile * len(self._signal_shares))
        alpha, sigma = math.sqrt(self._signal_shares[timestep]), math.sqrt(1 - self._signal_shares[timestep])
        targets = {"epsilon": noise, "v_prediction": alpha * noise - sigma * clean, "sample": clean}
        return Example(alpha * clean + sigma * noise, timestep, targets[self._prediction])
