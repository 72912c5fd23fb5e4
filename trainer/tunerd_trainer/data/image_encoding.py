"""Turns images into the tensors of their cache entries."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from tunerd_trainer.data.cache import Entry
from tunerd_trainer.data.image_batches import ImageBatch, Row, batches_of
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.text_encoders import not_finite

EncodeImage = Callable[[Tensor], tuple[Tensor, Tensor]]


def control_entry(row: Row) -> Entry:
    return row.entry, {"pixels": torch.from_numpy(np.array(row.image)).permute(2, 0, 1).contiguous()}


def mask_entry(row: Row, latent_factor: int) -> Entry:
    """Each latent pixel's weight is the mean of the mask over the pixels that it stands for."""
    pixels = torch.from_numpy(np.array(row.image, dtype=np.float32))
    return row.entry, {"mask": torch.nn.functional.avg_pool2d(pixels[None], latent_factor) / 255}


def latent_entries(rows: Iterable[Row], encode: EncodeImage, placement: Placement) -> Iterator[list[Entry]]:
    """Yields each batch's entries. While the device encodes one, the host stores the last and prepares the next."""
    running: tuple[ImageBatch, Tensor] | None = None
    for batch in batches_of(rows):
        pixels = torch.from_numpy(batch.pixels())
        # The one wait for the device. It comes first, since a copy would also wait for the batch queued before it.
        finished = (running[0], running[1].cpu()) if running else None
        running = batch, torch.stack(encode(pixels.to(placement.device, placement.image_encoder)), dim=1)
        if finished:
            yield _entries(*finished)
    if running:
        yield _entries(running[0], running[1].cpu())


def _entries(batch: ImageBatch, latents: Tensor) -> list[Entry]:
    is_finite = latents.isfinite().flatten(1).all(dim=1).tolist()
    for index, row in batch.rows.items():
        if not is_finite[index]:
            raise not_finite(str(row.crop.asset.location))
    return [(row.entry, {"mean": latents[index, 0], "std": latents[index, 1]}) for index, row in batch.rows.items()]
