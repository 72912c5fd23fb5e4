"""Loads the parts of a pinned model, one at a time and each straight onto its device."""

import importlib
import inspect
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError, safe_open

from tunerd_proto.internal.job_pb2 import Recipe
from tunerd_trainer.families.interface import Pipeline, family_named
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.problems import ProblemError, refusal


class BaseModel:
    def __init__(self, recipe: Recipe) -> None:
        self.folder = Path(recipe.model.folder)
        self.layout = layout_of(recipe.model)
        self.family = family_named(recipe.model.family, recipe.spec.model)

    def load(self, part: str, dtype: torch.dtype, device: torch.device) -> Any:
        """Weights are cast as they are read, so the host never holds a whole model in a wider type."""
        library, class_name = self.layout.index[part]
        part_class = getattr(importlib.import_module(library), class_name)
        try:
            if not issubclass(part_class, torch.nn.Module):
                return part_class.from_pretrained(self.folder / part)
            module, report = part_class.from_pretrained(
                self.folder / part,
                dtype=dtype,
                device_map={"": device},
                variant=self.layout.variant_of(part),
                use_safetensors=True,
                output_loading_info=True,
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise self._damaged(part, str(error)) from error
        except RuntimeError as error:
            if "out of meta tensor" not in str(
                error
            ):  # How diffusers fails when it places a weight that it never read.
                raise
            raise self._damaged(part, "some of its weights are missing") from error
        if missing := sorted(report["missing_keys"]):
            raise self._damaged(part, f"{len(missing)} of its weights are missing, such as {missing[0]}")
        return module.requires_grad_(False)

    def bytes_of(self, parts: Iterable[str], dtype: torch.dtype) -> int:
        """The memory that these parts' weights would take, from their files' headers."""
        count = 0
        for name in self.layout.files_of(*parts):
            if name.endswith(".safetensors"):
                with safe_open(self.folder / name, "pt") as file:
                    count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        return count * dtype.itemsize

    def pipeline(self, **parts: Any) -> Pipeline:
        """The stock pipeline, holding only the given parts."""
        pipeline_class = getattr(diffusers, self.layout.family.pipeline)
        arguments = inspect.signature(pipeline_class).parameters
        absent = {name: None for name, argument in arguments.items() if argument.default is argument.empty}
        settings = {
            name: value
            for name, value in self.layout.index.items()
            if name in arguments and not isinstance(value, list)
        }
        pipeline = pipeline_class(**(absent | settings | parts))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _damaged(self, part: str, why: str) -> ProblemError:
        reason = f"{self.folder / part} cannot be loaded: {why.rstrip('.')}."
        return refusal("MODEL_DAMAGED", reason, "Download or copy the model again.", field="model.path")
