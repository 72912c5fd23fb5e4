"""Finds the captions that a text encoder truncates. Only the tokenizers are loaded."""

from collections.abc import Iterator, Sequence
from functools import cache as memoized
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunerd_proto.dataset_files import sha256_of
from tunerd_trainer.core.files import key_of
from tunerd_trainer.core.reporter import Reporter
from tunerd_trainer.data.samples import Sample
from tunerd_trainer.data.scan_cache import remembered
from tunerd_trainer.models.loading import BaseModel

CAPTIONS_AT_ONCE = 1000
# Every token covers at least one byte, except the start, end and first-word markers.
EXTRA_TOKENS = 3


def truncated(model: BaseModel, samples: Sequence[Sample], cache: Path, reporter: Reporter) -> dict[int, set[str]]:
    """Maps each token limit to the captions that exceed it."""

    @memoized
    def tokenizer_of(part: str) -> Any:
        loaded = model.load(part, torch.float32, torch.device("cpu"))
        return getattr(loaded, "tokenizer", loaded)  # A processor contains one.

    def lengths(part: str, captions: Sequence[str], positions: list[int]) -> Iterator[int]:
        tokenizer = tokenizer_of(part)
        for start in reporter.track("count tokens", range(0, len(positions), CAPTIONS_AT_ONCE)):
            some = [captions[position] for position in positions[start : start + CAPTIONS_AT_ONCE]]
            yield from map(len, tokenizer(some, verbose=False).input_ids)

    layout, distinct = model.layout, {caption for sample in samples for caption in sample.captions}
    cut: dict[int, set[str]] = {}
    for part in layout.family.tokenizers:
        limit = model.family.token_limit(part) - model.family.template_tokens(partial(tokenizer_of, part))
        if captions := [caption for caption in distinct if len(caption.encode()) + EXTRA_TOKENS > limit]:
            tokenizer_files = (sha256_of(model.path(name)) for name in layout.files_of(part))
            subject = ("tokens", samples[0].target.sha256, *tokenizer_files)
            counts = remembered(cache, subject, list(map(key_of, captions)), partial(lengths, part, captions))
            if longer := {caption for caption, count in zip(captions, counts, strict=True) if count > limit}:
                cut.setdefault(limit, set()).update(longer)
    return cut
