"""How the transformer families turn latents and captions into sequences of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from torch.nn.utils.rnn import pad_sequence

from tunerd_trainer.models.family import DenoiserInput, Text


def patchify(images: Sequence[Tensor], patch: int) -> Tensor:
    """One sequence of tokens, (batch, tokens, channels), with the latents of each image in turn."""
    return torch.cat([pixel_unshuffle(latents, patch).flatten(2).transpose(1, 2) for latents in images], dim=1)


def unpatchify(tokens: Tensor, height: int, width: int, patch: int) -> Tensor:
    """The latents of the sequence's first image, whose size this is in latent pixels."""
    rows, columns = height // patch, width // patch
    return pixel_shuffle(tokens[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns)), patch)


def positions(images: Sequence[Tensor], patch: int, stride: int = 1) -> Tensor:
    """Each token's image number times `stride`, its row and its column."""
    # Built on the device, since a copy to it would make the host wait.
    options = {"device": images[0].device, "dtype": torch.float32}
    grids = []
    for number, latents in enumerate(images):
        rows, columns = (torch.arange(side // patch, **options) for side in latents.shape[2:])  # type: ignore[call-overload]
        grids.append(torch.cartesian_prod(rows.new_full([1], number * stride), rows, columns))
    return torch.cat(grids)


def padded_alike(texts: Sequence[Text], mask_name: str) -> list[Text]:
    """Pads single captions to one length, and gives each a boolean mask of its tokens."""
    captions = [text["prompt_embeds"][0] for text in texts]
    masks = pad_sequence([each.new_ones(len(each), dtype=torch.bool) for each in captions], batch_first=True)
    padded = zip(pad_sequence(captions, batch_first=True), masks, strict=True)
    return [{"prompt_embeds": tokens[None], mask_name: mask[None]} for tokens, mask in padded]


def masked_text(inputs: DenoiserInput) -> tuple[Tensor, Tensor | None]:
    """The captions, padded only to the longest, and a boolean mask of their tokens.

    A single caption gets no mask, since flash attention takes none.
    """
    tokens = inputs.text["prompt_embeds"][:, : max(inputs.text_lengths)]
    if len(tokens) == 1:
        return tokens, None
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return tokens, torch.stack([places < length for length in inputs.text_lengths])
