"""Tiny untrained text encoders. Each known word is one token, so a denoiser can learn to tell the words apart."""

import string
from collections.abc import Sequence
from typing import Any

from transformers import CLIPTextConfig, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

CHARACTERS = string.ascii_lowercase + string.digits


def clip(model_class: Any, words: Sequence[str], width: int, tokens: int) -> tuple[Any, Any]:
    pieces = [*CHARACTERS, *(f"{character}</w>" for character in CHARACTERS)]
    merges: list[tuple[str, str]] = []
    for word in words:  # Merge from the end, where the end-of-word mark keeps different words' merges apart.
        merges += [(word[start], f"{word[start + 1 :]}</w>") for start in reversed(range(len(word) - 1))]
    merges = list(dict.fromkeys(merges))
    pieces += [*map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=tokens)
    config = CLIPTextConfig(
        vocab_size=len(pieces),
        hidden_size=width,
        intermediate_size=width,
        projection_dim=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=tokens,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return model_class(config).eval(), tokenizer


def t5(words: Sequence[str], width: int, layers: int = 1) -> tuple[Any, Any]:
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    pieces = ["<pad>", "</s>", "<unk>", space, *CHARACTERS, *(space + word for word in words)]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    config = T5Config(vocab_size=len(pieces), d_model=width, d_kv=8, d_ff=width, num_layers=layers, num_heads=2)
    return T5EncoderModel(config).eval(), tokenizer
