"""The one interface through which the trainer uses a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunerd_proto.v1 import ExportSpec, RunSpec
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.core.tensor_files import is_finite, write_tensors
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.modules import SECOND_EXPERT, Modules
from tunerd_trainer.problems import refusal

MODEL_FILE = "diffusion_pytorch_model.safetensors"


@dataclass(frozen=True)
class TrainedWeights:
    """A checkpoint's weights, and the form in which they are to be exported."""

    step: int
    file: Path
    read: Callable[[str], Tensor]  # Returns a weight by name, or its EMA if the options ask for that.
    options: ExportSpec
    dtype: torch.dtype

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        cast = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        if not is_finite(tensor):
            raise refusal("NOT_FINITE", f"The weights of {name} are not finite.", "Export an earlier step.")
        if not is_finite(cast):
            reason = f"The weights of {name} are too large for {self.options.dtype}."
            raise refusal("NOT_FINITE", reason, "Export as fp32.", field="export.dtype")
        return cast.contiguous()

    def reader_for(self, denoiser: int) -> Callable[[str], Tensor]:
        """Reads the weights of the first or the second denoiser, by their names within it."""
        return lambda name: self.read(f"{SECOND_EXPERT}.{name}" if denoiser else name)

    def write_model(
        self, skeleton: Any, read: Callable[[str], Tensor], folder: Path, extra: Mapping[str, Tensor] = {}
    ) -> None:
        """Writes each tensor of `skeleton` in turn, so that the whole model is never in host memory."""
        shapes = torch.nn.Module.to(skeleton, self.dtype).state_dict() | dict(extra)
        write_tensors(
            folder / MODEL_FILE, shapes, lambda name, tensor: tensor if name in extra else self.cast(name, read(name))
        )


@dataclass(frozen=True)
class CardText:
    """A method's part of the model card. In the code, `folder` is the export and `pipeline` the loaded base model."""

    title: str  # Followed by the base model's name.
    advice: str = ""  # Which file to give to which program.
    pipeline: str = ""  # A class to use in place of the family's.
    parts: Mapping[str, str] = field(default_factory=dict)  # Code that loads each module that the pipeline is given.
    loading: Sequence[str] = ()  # Lines of code that follow the loading of the pipeline.
    arguments: Mapping[str, str] = field(default_factory=dict)  # Code for more arguments of the pipeline's call.


@dataclass(frozen=True)
class Method(ABC):
    spec: RunSpec

    def base_dtype(self, placement: Placement) -> torch.dtype:
        """The dtype in which the base model's denoiser is loaded."""
        return placement.compute

    @abstractmethod
    def attach(self, modules: Modules, placement: Placement, model: BaseModel | None) -> None:
        """Adds or unfreezes the weights to train in `modules`, whose denoiser is frozen. The probe has no `model`."""

    def weights(self, modules: Modules) -> dict[str, Tensor]:
        """The live tensors that a checkpoint stores."""
        return modules.trained_parameters()

    @abstractmethod
    def export(self, weights: TrainedWeights, model: BaseModel, folder: Path, reporter: Reporter) -> None: ...

    @abstractmethod
    def card_text(self, layout: Layout, options: ExportSpec, files: Collection[str]) -> CardText:
        """`files` are the names of the files that `export` wrote."""
