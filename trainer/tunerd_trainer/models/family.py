"""The one interface through which the trainer uses a family."""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import diffusers
import torch
from PIL.Image import Image
from torch import Tensor

from tunerd_proto.v1 import ModelSpec, ObjectiveSpec
from tunerd_trainer.core.buckets import Shape, Size
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout, names_a_part
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.objectives import Diffusion, FlowMatching, Objective

# An encoded caption, under the names of the pipeline's own arguments. Each tensor has a batch dimension.
Text = dict[str, Tensor]
# diffusers' pipelines and models have no useful static types.
Pipeline = Any
Vae = Any
LoadTokenizer = Callable[[], Any]
TOKEN_IDS = "input_ids"  # In a `Text`, the input of the text encoders that are trained.


@dataclass(frozen=True)
class DenoiserInput:
    latents: Tensor  # (batch, channels, height, width), with noise. A video model's have frames before the height.
    timesteps: Tensor  # (batch,), on the scheduler's scale: usually 0 to 1000.
    text: Text
    framing: Tensor  # (batch, 6), in pixels: the source's height and width, the crop's top and left, height and width.
    # What is aligned with the target: a control image as (batch, 3, height, width) in uint8, or a clip's conditions.
    paired: dict[str, Tensor]
    references: tuple[Tensor, ...] = ()  # The latents of each reference image, without noise.
    text_lengths: tuple[int, ...] = ()  # Each caption's own tokens. In `text`, the shorter ones are followed by zeros.
    expert: str = ""  # In a model with two denoisers, the part that serves all these timesteps.

    def map(self, change: Callable[[Tensor], Tensor]) -> "DenoiserInput":
        text, paired = ({name: change(tensor) for name, tensor in each.items()} for each in (self.text, self.paired))
        latents, timesteps, framing, *references = map(
            change, (self.latents, self.timesteps, self.framing, *self.references)
        )
        return DenoiserInput(
            latents, timesteps, text, framing, paired, tuple(references), self.text_lengths, self.expert
        )

    def rows(self, rows: slice) -> "DenoiserInput":
        return replace(self.map(itemgetter(rows)), text_lengths=self.text_lengths[rows])


def text_length(text: Text) -> int:
    return next((text[name].shape[1] for name in ("prompt_embeds", TOKEN_IDS) if name in text), 0)


class Family(ABC):
    def __init__(self, spec: ModelSpec, layout: Layout, *, trains_text_encoders: bool = False) -> None:
        self.spec, self.layout, self.trains_text_encoders = spec, layout, trains_text_encoders

    @property
    def frozen_text_parts(self) -> tuple[str, ...]:
        trained = self.layout.family.clip_encoders if self.trains_text_encoders else ()
        return tuple(part for part in self.layout.family.text_parts if part not in trained)

    @abstractmethod
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        """`pipeline` has only `frozen_text_parts`. The empty caption gives the unconditional embedding."""

    @abstractmethod
    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        """The largest shapes that the denoiser gets for a caption, without the batch dimension, from the configs."""

    @abstractmethod
    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        """The prediction, in the shape of the latents."""

    def embed_text(self, modules: Modules, text: Text) -> Text:
        """Completes a batch of `encode_text`'s results, by running the text encoders that are trained."""
        return text

    def predict(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        """The whole forward pass of a step."""
        return self.denoise(modules, replace(inputs, text=self.embed_text(modules, inputs.text)))

    def text_settings(self) -> tuple[object, ...]:
        """The family's own settings that change the result of `encode_text`, for the cache's keys."""
        return ()

    def token_limit(self, tokenizer: str) -> int:
        """The most tokens of a caption, with its special ones, that are kept from the part named `tokenizer`."""
        is_long = tokenizer == self.layout.family.long_tokenizer
        return self.spec.max_text_tokens if is_long else int(self.layout.configs[tokenizer]["model_max_length"])

    def encode_edit(self, pipeline: Pipeline, caption: str, references: Sequence[Image]) -> Text:
        """Takes the place of `encode_text` where the facts say that references reach the text encoder."""
        return self.encode_text(pipeline, caption)

    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        """How many of the `max_text_tokens` go to a template around the caption."""
        return 0

    def added_text_tokens(self, references: Sequence[Size]) -> int:
        """The most tokens that `encode_edit` adds to those of `text_shapes`."""
        return 0

    def example_text(self, samples: int, references: Sequence[Size], dtype: torch.dtype) -> Text:
        shapes, added = self.text_shapes().items(), self.added_text_tokens(references)
        return {name: torch.zeros(samples, tokens + added, *rest, dtype=dtype) for name, (tokens, *rest) in shapes}

    def example_inputs(
        self, size: Shape, samples: int, roles: Iterable[str], references: Sequence[Size], dtype: torch.dtype
    ) -> DenoiserInput:
        """Zeros in the shapes of real inputs, for the dry run and for compiling. `dtype` is that of the text."""
        latent, text = self.layout.latents, self.example_text(samples, references, dtype)
        target, *others = (
            torch.zeros(samples, latent.channels, height // latent.factor, width // latent.factor)
            for width, height in (size.size, *references)
        )
        paired = {role: torch.zeros(samples, 3, size.height, size.width, dtype=torch.uint8) for role in roles}
        lengths = (text_length(text),) * samples
        return DenoiserInput(
            target, torch.zeros(samples), text, torch.zeros(samples, 6), paired, tuple(others), lengths
        )

    def objective(self, spec: ObjectiveSpec) -> Objective:
        if flow := self.layout.family.flow:
            return FlowMatching(self.layout.scheduler, spec, flow, self.layout.token_side, self.layout.experts)
        return Diffusion(self.layout.scheduler, spec)

    def pipeline(self, **parts: Any) -> Pipeline:
        """The stock pipeline, with only the given parts."""
        facts = self.layout.family
        pipeline_class = getattr(diffusers, facts.controlnet_pipeline if "controlnet" in parts else facts.pipeline)
        arguments = inspect.signature(pipeline_class).parameters
        absent = {name: None for name, argument in arguments.items() if argument.default is argument.empty}
        settings = {name: value for name, value in self.layout.index.items() if not names_a_part(value)}
        given = absent | settings | parts | {"requires_safety_checker": False}
        pipeline = pipeline_class(**{name: value for name, value in given.items() if name in arguments})
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        """Generates latents with a pipeline that has no text parts. `options` are a stock pipeline's arguments."""
        negatives = {f"negative_{name}": tensor for name, tensor in negative.items()}
        latents: Tensor = pipeline(**text, **negatives, **({"output_type": "latent"} | options)).images
        return latents

    def latent_size(self, options: Mapping[str, Any]) -> tuple[int, int]:
        """The height and the width of the latents that `sample` is asked for."""
        return options["height"] // self.layout.latents.factor, options["width"] // self.layout.latents.factor

    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the latents, on the denoiser's scale."""
        shift, scale = _latent_scale(vae)  # First, since a copy to the device waits for the work before it.
        posterior = vae.encode(pixels).latent_dist
        return (posterior.mean - shift) * scale, posterior.std * scale

    def decode_image(self, vae: Vae, latents: Tensor) -> Tensor:
        shift, scale = _latent_scale(vae)
        pixels: Tensor = vae.decode((latents.float() / scale + shift).to(vae.dtype)).sample
        return pixels

    def set_vae_tiling(self, vae: Vae, is_tiled: bool) -> None:  # noqa: B027
        """Only a video model's VAE works in tiles."""

    def derived_weights(self) -> dict[str, Tensor]:
        """Tensors that the published denoiser's files have and our class lacks. A full export writes them too."""
        return {}

    def card_setup(self) -> list[str]:
        """Lines for the model card's program, where the stock `pipeline` must be repaired to match training."""
        return []

    def card_arguments(self, arguments: dict[str, str]) -> dict[str, str]:
        """Adapts the arguments of the card's pipeline call, which are code, where this pipeline's are unusual."""
        return arguments


class PixelFamily(Family):
    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return pixels, torch.zeros_like(pixels)

    def decode_image(self, vae: Vae, latents: Tensor) -> Tensor:
        return latents


def family_class(facts: FamilyFacts) -> type[Family]:
    found: type[Family] = pkgutil.resolve_name(f"{__package__}.families.{facts.implementation}")
    return found


def padded_tokens(pipeline: Pipeline, caption: str, length: int) -> Any:
    tokens = pipeline.tokenizer(caption, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return tokens.to(pipeline.text_encoder.device)


def empty_chat_tokens(tokenizer: Any, **options: Any) -> int:
    """The length of the tokenizer's chat template around an empty caption."""
    chat = [{"role": "user", "content": ""}]
    return len(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **options))


def _latent_scale(vae: Vae) -> tuple[Tensor | float, Tensor | float]:
    config = vae.config
    if config.latents_mean is None or config.latents_std is None:
        return config.shift_factor or 0.0, config.scaling_factor
    mean, std = torch.tensor([config.latents_mean, config.latents_std], device=vae.device)[:, :, None, None]
    return mean, config.scaling_factor / std
