"""Loads the parts of a pinned model, one at a time and each straight onto its device."""

import importlib
import inspect
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError, safe_open

from tunerd_proto.internal.job_pb2 import Recipe
from tunerd_trainer.families.interface import Pipeline, family_named
from tunerd_trainer.models.pinning import layout_of
from tunerd_trainer.models.quantization import PACKERS, quantize_onto
from tunerd_trainer.problems import ProblemError, refusal


class BaseModel:
    def __init__(self, recipe: Recipe) -> None:
        self.folder = Path(recipe.model.folder)
        self.layout = layout_of(recipe.model)
        self.family = family_named(recipe.model.family, recipe.spec.model)

    def load(self, part: str, dtype: torch.dtype, device: torch.device) -> Any:
        """Weights are cast as they are read, so the host never holds a whole model in a wider type."""
        part_class = self._class_of(part)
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
                # On CUDA, transformers would fetch code from the Hub for some layers, and run it.
                **{"use_kernels": False} if self.layout.index[part][0] == "transformers" else {},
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

    def stored_dtype(self, part: str) -> torch.dtype:
        """The narrowest that holds the part's weights exactly. Loaded so, they need not be copied."""
        kinds = set()
        for name in (name for name in self.layout.files_of(part) if name.endswith(".safetensors")):
            try:
                with safe_open(self.folder / name, "pt") as file:
                    kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise self._damaged(part, str(error)) from error
        return torch.bfloat16 if kinds == {"BF16"} else torch.float16 if kinds == {"F16"} else torch.float32

    def load_text_part(self, part: str, quantization: str, dtype: torch.dtype, device: torch.device) -> Any:
        if part not in self.layout.family.text_encoders or quantization not in PACKERS:
            return self.load(part, dtype, device)
        encoder = self.load(part, dtype, torch.device("cpu"))
        quantize_onto(encoder, PACKERS[quantization], device)
        return encoder

    def skeleton(self, part: str) -> Any:
        """The frozen part on the meta device, from its config alone."""
        part_class, config = self._class_of(part), dict(self.layout.configs[part])
        with torch.device("meta"):
            is_diffusers = hasattr(part_class, "from_config")
            module = (
                part_class.from_config(config)
                if is_diffusers
                else part_class(part_class.config_class.from_dict(config))
            )
        return module.requires_grad_(False)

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

    def _class_of(self, part: str) -> Any:
        library, class_name = self.layout.index[part]
        if not (part_class := getattr(importlib.import_module(library), class_name, None)):
            raise self._damaged(part, f"{library} has no {class_name}")
        return part_class

    def _damaged(self, part: str, why: str) -> ProblemError:
        reason = f"{self.folder / part} cannot be loaded: {why.rstrip('.')}."
        return refusal("MODEL_DAMAGED", reason, "Download or copy the model again.", field="model.path")
