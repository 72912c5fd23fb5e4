"""All the state that training changes: the modules, the optimizer, the loss scale and the EMA."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from tunerd_proto.internal import RankCommand
from tunerd_proto.v1 import RunSpec
from tunerd_trainer.core.choices import recomputed_blocks
from tunerd_trainer.engine.distribution import Distribution
from tunerd_trainer.engine.ema import Ema
from tunerd_trainer.engine.optimizers import build_optimizer
from tunerd_trainer.engine.parameter_groups import parameter_groups
from tunerd_trainer.engine.passes import Denoise, recompute_first
from tunerd_trainer.engine.ranks import SINGLE_PROCESS, Ranks
from tunerd_trainer.engine.replicas import Replicas
from tunerd_trainer.engine.schedule_free import AVERAGE
from tunerd_trainer.engine.setup import load_modules
from tunerd_trainer.engine.shards import Shards
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.methods import method_of
from tunerd_trainer.models.modules import Modules


class TrainState:
    def __init__(
        self, modules: Modules, denoise: Denoise, spec: RunSpec, placement: Placement, ranks: Ranks = SINGLE_PROCESS
    ) -> None:
        self.modules, self.denoise, self.spec, self.placement, self.ranks = modules, denoise, spec, placement, ranks
        self.steps_done = self.recomputed_blocks = 0
        self.recompute(recomputed_blocks(spec.gradient_checkpointing))
        self._weights = method_of(spec).weights(modules)
        multi_process = Shards if isinstance(modules.denoiser, FSDPModule) else Replicas
        self.distribution = (multi_process if ranks.world_size > 1 else Distribution)(modules, ranks)
        self.parameters = self.distribution.parameters
        self.groups = parameter_groups(self.parameters, spec.lora)
        self.optimizer = build_optimizer(spec.optimizer, *(group.weights for group in self.groups))
        self.scaler = placement.gradient_scaler()
        self.ema = Ema(self.parameters, spec.ema.decay) if spec.ema.decay else None
        self._set_aside: dict[str, Tensor] = {}  # The parameters' values, while an average is in their place.
        # The state changes only under this lock. Another thread that takes it sees `steps_done` whole steps.
        self.lock = threading.Lock()

    @classmethod
    def load(cls, model: BaseModel, spec: RunSpec, placement: Placement, ranks: Ranks = SINGLE_PROCESS) -> "TrainState":
        return cls(load_modules(model, spec, placement, ranks), model.family.predict, spec, placement, ranks)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The weights that training has produced, for a checkpoint, even while the EMA is swapped into the modules."""
        averages = {name: self.distribution.as_saved(name, tensor) for name, tensor in self.averages.items()}
        return self._weights | self._set_aside | averages

    @property
    def averages(self) -> dict[str, Tensor]:
        """A schedule-free optimizer's result, for the parameters that it has updated. Empty for other optimizers."""
        states = ((name, self.optimizer.state.get(weight, {})) for name, weight in self.parameters.items())
        return {name: state[AVERAGE] for name, state in states if AVERAGE in state}

    @property
    def training_point(self) -> dict[str, Tensor]:
        """The parameters' values for the next step, even while an average is swapped into the modules."""
        return self.parameters | self._set_aside

    def recompute(self, blocks: int) -> None:
        """Turns gradient checkpointing on for at least the first `blocks` blocks."""
        if blocks > self.recomputed_blocks:
            self.recomputed_blocks = blocks
            recompute_first(self.modules, blocks)

    @torch.no_grad()
    def use_average(self, is_used: bool) -> None:
        """Swaps the EMA in, or else the optimizer's average; or swaps the parameters' own values back, bit for bit.

        Their copy uses the memory that the gradients have freed.
        """
        if not (average := self.ema.tensors if self.ema else self.averages):
            return
        if self.distribution.is_sharded:
            self.ranks.broadcast_command(RankCommand(use_average=is_used))
        with self.lock:
            if is_used:
                self._set_aside = {name: self.parameters[name].clone() for name in average}
            for name, tensor in (average if is_used else self._set_aside).items():
                self.parameters[name].copy_(tensor)
            if not is_used:
                self._set_aside = {}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, with averaged weights if there are any. Passes run uncompiled, since their shapes vary."""
        self.modules.eval()
        try:
            self.use_average(True)
            with self.distribution.main_rank_only(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.use_average(False)
            self.modules.train()
