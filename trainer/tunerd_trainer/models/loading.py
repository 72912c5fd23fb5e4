"""Loads the parts of a pinned model, one at a time and each straight onto its device."""

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.loaders.single_file import load_single_file_sub_model
from diffusers.loaders.single_file_utils import SingleFileComponentError
from safetensors import SafetensorError, safe_open

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import ObjectiveSpec
from tunerd_trainer.core.imports import no_warnings
from tunerd_trainer.core.text_settings import trains_text_encoders
from tunerd_trainer.hardware.placement import HOST
from tunerd_trainer.models.deferred_casts import defer_casts
from tunerd_trainer.models.family import family_class
from tunerd_trainer.models.family_facts import T5
from tunerd_trainer.models.layout import INDEX, SINGLE_FILE
from tunerd_trainer.models.pinning import layout_of, path_in
from tunerd_trainer.models.quantization import quantizable_layers, quantize_onto
from tunerd_trainer.models.scheduler import sampling_schedule
from tunerd_trainer.models.single_file import for_diffusers, keys_of
from tunerd_trainer.models.stored_weights import StoredWeights, Tensors, with_diffusers_names
from tunerd_trainer.models.weight_formats import PACKERS
from tunerd_trainer.problems import ProblemError, refusal


class BaseModel:
    """A part that the family lacks, such as a pixel model's VAE, loads as an empty module."""

    def __init__(self, recipe: Recipe) -> None:
        self.path = partial(path_in, recipe.model)
        self.layout = layout_of(recipe.model)
        trains_text = trains_text_encoders(recipe.spec)
        self.family = family_class(self.layout.family)(recipe.spec.model, self.layout, trains_text_encoders=trains_text)

    def load(self, part: str, dtype: torch.dtype, device: torch.device) -> Any:
        """Weights are cast as they are read, so the host never has a whole model in a wider dtype."""
        if part not in self.layout.configs or device.type == "meta":
            return torch.nn.Module.to(self.skeleton(part), dtype)
        part_class, folder = self._class_of(part), self.path(self.layout.config_name(part)).parent
        with self._reading(part):
            if not issubclass(part_class, torch.nn.Module):
                return part_class.from_pretrained(folder, trust_remote_code=False)
            if self.layout.is_in_single_file(part) and self._loads_as_stored(part):
                module, scales = self._as_stored(part)
                defer_casts(module, [], dtype, scales)
                missing = []
            elif self.layout.is_in_single_file(part):
                module = self._from_single_file(part, dtype)
                missing = _unloaded_weights(module)
            else:
                module, report = part_class.from_pretrained(
                    folder,
                    dtype=dtype,
                    device_map={"": device},
                    variant=self.layout.variant_of(part),
                    use_safetensors=True,
                    output_loading_info=True,
                    # On CUDA, transformers would fetch code from the Hub for some layers, and run it.
                    **{} if hasattr(part_class, "from_config") else {"use_kernels": False},
                )
                missing = sorted(report["missing_keys"])
        self._require_complete(part, missing)
        return torch.nn.Module.to(module, device).requires_grad_(False).eval()

    def load_mapped(self, part: str, dtype: torch.dtype) -> Any:
        """Like `load` onto the host, but the blocks' linear layers stay memory-mapped in their stored dtype."""
        if self._loads_as_stored(part):
            module, scales = self._as_stored(part)
        elif part in self.layout.family.text_encoders:
            module, scales = self.load(part, self.stored_dtype(part), HOST), {}
        else:
            return self.load(part, dtype, HOST)
        defer_casts(module, quantizable_layers(module), dtype, scales)
        return module

    def stored_keys(self, part: str) -> list[str]:
        return [key for _, key in self._stored_tensors(part, "pread")]

    def stored_dtype(self, part: str) -> torch.dtype:
        """The narrowest dtype that represents the part's weights exactly. Loading in that dtype avoids a copy."""
        with self._reading(part):
            kinds = {file.get_slice(key).get_dtype() for file, key in self._stored_tensors(part, "pread")}
        kinds -= {"I64", "F8_E4M3", "F8_E5M2"}
        return torch.bfloat16 if kinds <= {"BF16"} else torch.float16 if kinds == {"F16"} else torch.float32

    def load_text_part(self, part: str, quantization: str, dtype: torch.dtype, device: torch.device) -> Any:
        if part not in self.layout.family.text_encoders or quantization not in PACKERS:
            return self.load(part, dtype, device)
        encoder = self.load_mapped(part, dtype)
        quantize_onto(encoder, PACKERS[quantization], device)
        return encoder

    def load_image_encoder(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """The parts that embed an image-to-video model's first frame, by name. Empty for most models."""
        return {part: self.load(part, dtype, device) for part in self.layout.image_encoder_parts}

    def scheduler(self, objective: ObjectiveSpec, spacing: str = "") -> Any:
        """A scheduler that matches how `objective` trains the model. None if the family has no scheduler."""
        if not self.layout.scheduler:
            return None
        own_class = self._class_of("scheduler")
        schedule = sampling_schedule({**self.layout.scheduler, "_class_name": own_class.__name__}, objective, spacing)
        return getattr(diffusers, schedule["_class_name"], own_class).from_config(schedule)

    def skeleton(self, part: str) -> Any:
        """The frozen part on the meta device, from its config alone."""
        if part not in self.layout.configs:
            return torch.nn.Module()
        part_class, config = self._class_of(part), dict(self.layout.configs[part])
        try:
            with torch.device("meta"):
                if hasattr(part_class, "from_config"):
                    return part_class.from_config(config).requires_grad_(False)
                return part_class(part_class.config_class.from_dict(config)).requires_grad_(False)
        except ValueError as error:
            raise self._damaged(part, str(error)) from error

    def _stored_tensors(self, part: str, backend: str) -> Iterator[tuple[Any, str]]:
        """Each of the part's tensors, as its open file and its key."""
        for name in (name for name in self.layout.files_of(part) if name.endswith(".safetensors")):
            with safe_open(self.path(name), "pt", backend=backend) as file:
                keys = keys_of(self.layout.family, part, file.keys()) if name.endswith(SINGLE_FILE) else file.keys()
                yield from ((file, key) for key in keys)

    def _stored_weights(self, part: str) -> StoredWeights:
        return StoredWeights.of({key: file.get_tensor(key) for file, key in self._stored_tensors(part, "mmap")})

    def _loads_as_stored(self, part: str) -> bool:
        """True for the large parts that are published in fp8 or in mixed dtypes, which the libraries' loaders copy."""
        return self._is_denoiser(part) or self._class_of(part).__name__ == "T5EncoderModel"

    def _is_denoiser(self, part: str) -> bool:
        return part in (*self.layout.denoisers, *self.layout.idle_experts)

    def _as_stored(self, part: str) -> tuple[Any, Tensors]:
        """The module with the files' own tensors, and the scales that they have yet to be multiplied by."""
        with self._reading(part):
            weights = self._stored_weights(part)
            if self._is_denoiser(part):
                with init_empty_weights():
                    module = self._class_of(part).from_config(dict(self.layout.configs[part])).requires_grad_(False)
                if self.layout.is_in_single_file(part):
                    weights = weights.renamed(partial(with_diffusers_names, module))
                module._fix_state_dict_keys_on_load(weights.tensors)  # Renames the oldest UNets' attention layers.
            else:
                weights = weights.renamed(lambda tensors: {key.removeprefix(T5): each for key, each in tensors.items()})
                module = self.skeleton(part)
                module.set_input_embeddings(module.shared)  # A file may store the tied embedding under either name.
        try:
            module.load_state_dict(weights.tensors, strict=False, assign=True)
        except RuntimeError as error:  # A tensor has the wrong shape.
            raise self._damaged(part, " ".join(str(error).split())[:300]) from error
        self._require_complete(part, _unloaded_weights(module))
        return module.eval(), weights.scales

    def _from_single_file(self, part: str, dtype: torch.dtype) -> Any:
        tensors = self._stored_weights(part).scaled()
        with no_warnings():  # Many single files have unused keys, which diffusers warns about.
            return load_single_file_sub_model(
                *self.layout.index[part],
                name=part,
                checkpoint=for_diffusers(tensors),
                pipelines=None,
                is_pipeline_module=False,
                cached_model_config_path=str(self.path(INDEX).parent),
                local_files_only=True,
                torch_dtype=dtype,
            )

    def _class_of(self, part: str) -> Any:
        if own_class := self.layout.family.part_classes.get(part):
            return pkgutil.resolve_name(own_class)
        library, class_name = self.layout.index[part]
        if not (part_class := getattr(importlib.import_module(library), class_name, None)):
            raise self._damaged(part, f"{library} has no {class_name}")
        return part_class

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError, SingleFileComponentError) as error:
            raise self._damaged(part, str(error)) from error
        except KeyError as error:
            raise self._damaged(part, f"it lacks {error}") from error
        except RuntimeError as error:
            if "out of meta tensor" not in str(error):  # diffusers' error for a weight that the files lack.
                raise
            raise self._damaged(part, "some of its weights are missing") from error

    def _require_complete(self, part: str, missing: list[str]) -> None:
        if missing:
            raise self._damaged(part, f"{len(missing)} of its weights are missing, such as {missing[0]}")

    def _damaged(self, part: str, why: str) -> ProblemError:
        place = f"The {part} in {self.path(f'{part}/{SINGLE_FILE}')}" if self.layout.is_in_single_file(part) else None
        reason = f"{place or self.path(self.layout.config_name(part)).parent} cannot be loaded: {why.rstrip('.')}."
        return refusal("MODEL_DAMAGED", reason, "Download or copy the model again.", field="model.path")


def _unloaded_weights(module: torch.nn.Module) -> list[str]:
    return [name for name, weight in module.named_parameters() if weight.is_meta]
