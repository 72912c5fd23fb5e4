"""What the families with CLIP text encoders share: chunks of tokens, `clip_skip`, and encoders in training."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.models.family import TOKEN_IDS, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules

MARKERS = 2  # Each chunk begins and ends with a special token.
TOKENS = (TOKEN_IDS, "attention_mask")
Encoders = Mapping[str, Any]


class ClipFamily(Family):
    """A caption is encoded in two halves. If CLIP is trained, the first is cached and the second runs in the step."""

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        text = self._tokens(pipeline, caption) | self.frozen_text(pipeline, caption)
        return text if self.trains_text_encoders else self.run_clip(pipeline.components, text)

    def embed_text(self, modules: Modules, text: Text) -> Text:
        return self.run_clip(modules.text_encoders, text) if self.trains_text_encoders else text

    def frozen_text(self, pipeline: Pipeline, caption: str) -> Text:
        """What `run_clip` needs besides the token ids, such as T5's embedding."""
        return {}

    def example_frozen_text(self, samples: int, dtype: torch.dtype) -> Text:
        return {}

    @abstractmethod
    def run_clip(self, encoders: Encoders, text: Text) -> Text:
        """The arguments of the stock pipeline, for a batch of the first half's results."""

    def example_text(self, samples: int, references: Sequence[Size], dtype: torch.dtype) -> Text:
        if not self.trains_text_encoders:
            return super().example_text(samples, references, dtype)
        shape = (samples, self.max_chunks, self.layout.family.clip_count, self.chunk_length)
        return {name: torch.ones(shape, dtype=torch.int64) for name in TOKENS} | self.example_frozen_text(
            samples, dtype
        )

    def token_limit(self, tokenizer: str) -> int:
        if tokenizer == self.layout.family.long_tokenizer:
            return super().token_limit(tokenizer)
        return self.max_chunks * (self.chunk_length - MARKERS) + MARKERS

    def text_settings(self) -> tuple[object, ...]:
        settings = (self.max_chunks, self.clip_skip, self.trains_text_encoders)
        return () if settings == (1, self.layout.family.default_clip_skip, False) else settings

    def card_arguments(self, arguments: dict[str, str]) -> dict[str, str]:
        """diffusers counts the layers that are skipped beyond the pipeline's default."""
        if (default := self.layout.family.default_clip_skip) and self.spec.clip_skip not in (0, default):
            return arguments | {"clip_skip": str(self.spec.clip_skip - default)}
        return arguments

    @property
    def clip_skip(self) -> Any:
        default = self.layout.family.default_clip_skip
        return default and (self.spec.clip_skip or default)

    @property
    def chunk_length(self) -> int:
        return int(self.layout.configs["tokenizer"]["model_max_length"])

    @property
    def max_chunks(self) -> int:
        """Where the family has a T5, `max_text_tokens` is for that, and CLIP gets one chunk."""
        if self.layout.family.long_tokenizer:
            return 1
        return max(1, self.spec.max_text_tokens // (self.chunk_length - MARKERS))

    def clip_outputs(self, encoders: Encoders, text: Text) -> list[Any]:
        """Each CLIP's output, with a row for each chunk of each sample."""
        outputs = []
        for index, clip in enumerate(encoders[name] for name in self.layout.family.clip_encoders):
            ids, mask = (text[name][:, :, index].flatten(0, 1).to(clip.device) for name in TOKENS)
            is_masked = getattr(clip.config, "use_attention_mask", False)
            outputs.append(clip(ids, attention_mask=mask if is_masked else None, output_hidden_states=True))
        return outputs

    def hidden_states(self, outputs: Sequence[Any]) -> Tensor:
        """The outputs of the layer that `clip_skip` picks, side by side."""
        return torch.cat([each.hidden_states[-self.clip_skip] for each in outputs], dim=-1)

    def encode_with_t5(self, pipeline: Pipeline, caption: str) -> Tensor:
        facts, length = self.layout.family, self.spec.max_text_tokens
        tokenizer, encoder = getattr(pipeline, facts.long_tokenizer), getattr(pipeline, facts.text_encoders[-1])
        ids = tokenizer(caption, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        embedding: Tensor = encoder(ids.input_ids.to(encoder.device))[0]
        return embedding

    def _tokens(self, pipeline: Pipeline, caption: str) -> Text:
        """Each is (1, chunks, CLIP encoders, tokens). As in ComfyUI, a caption has only as many chunks as it needs."""
        facts = self.layout.family
        tokenizers = [getattr(pipeline, name) for name in facts.tokenizers[: facts.clip_count]]
        options = {"padding": "max_length", "max_length": self.chunk_length, "truncation": True}
        # The tokenizers may disagree on a caption's length, and the shorter result then gets empty chunks.
        padded = [
            each([caption, *[""] * self.max_chunks], return_overflowing_tokens=True, **options) for each in tokenizers
        ]
        count = min(max(each.overflow_to_sample_mapping.count(0) for each in padded), self.max_chunks)
        return {name: torch.tensor([[each[name][:count] for each in padded]]).transpose(1, 2) for name in TOKENS}


def joined_chunks(rows: Tensor, text: Text) -> Tensor:
    """Puts each sample's chunks end to end."""
    return rows.reshape(len(text[TOKEN_IDS]), -1, rows.shape[-1])
