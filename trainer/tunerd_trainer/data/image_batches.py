"""Groups images into batches for the VAE, so that no image's latents depend on which others are encoded.

Kernels round differently for each batch size, and some for each row: on a CPU, the end of a thread's chunk takes a
scalar path. So an image's size decides the batch size, its cache key decides its row, and an unused row is padded.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.data.images import pixels_of
from tunerd_trainer.data.samples import Crop

# A change to either of these changes the rounding of small images' latents.
BATCH_PIXELS, MAX_BATCH_SIZE = 2**17, 16
MAX_WAITING_PIXELS = 2**25  # About 130 MB of images may wait for their batches to fill.


class Row(NamedTuple):
    entry: Path
    crop: Crop
    image: Image


class ImageBatch(NamedTuple):
    size: Size
    rows: dict[int, Row]  # By index. The others are padding.

    def pixels(self) -> NDArray[np.float32]:
        pixels = np.zeros((batch_size_for(self.size), 3, self.size.height, self.size.width), np.float32)
        for index, row in self.rows.items():
            pixels[index] = pixels_of(row.image)
        return pixels


def batch_size_for(size: Size) -> int:
    return max(1, min(MAX_BATCH_SIZE, BATCH_PIXELS // math.prod(size)))


def batches_of(rows: Iterable[Row], max_waiting_pixels: int = MAX_WAITING_PIXELS) -> Iterator[ImageBatch]:
    """Yields a batch when each of its rows has an image. It pads at the end, or if too many images are waiting."""
    queues = defaultdict[Size, dict[int, deque[Row]]](dict)  # By size and index. No queue is empty.
    waiting_pixels = 0

    def take(size: Size) -> ImageBatch:
        nonlocal waiting_pixels
        batch = ImageBatch(size, {index: queue.popleft() for index, queue in queues[size].items()})
        queues[size] = {index: queue for index, queue in queues[size].items() if queue}
        waiting_pixels -= len(batch.rows) * math.prod(size)
        return batch

    for row in rows:
        size = row.crop.bucket
        queues[size].setdefault(int(row.entry.name, 16) % batch_size_for(size), deque()).append(row)
        waiting_pixels += math.prod(size)
        if len(queues[size]) == batch_size_for(size):
            yield take(size)
        while waiting_pixels > max_waiting_pixels:
            yield take(max(queues, key=lambda each: len(queues[each]) / batch_size_for(each)))
    for size in list(queues):
        while queues[size]:
            yield take(size)
