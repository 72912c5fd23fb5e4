"""Turns PyAV's frames into the pictures that a player shows: upright, opaque, and in sRGB's colours."""

import struct
from typing import Any

import numpy as np
from av import FFmpegError
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.data.hdr import HLG, PQ, tone_mapped
from tunerd_trainer.data.images import flattened

UNSPECIFIED, MAX_SD_SIZE = 2, (1024, 576)
# The same bits on every CPU, with each pixel's colour interpolated.
EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
# By the signs of the display matrix's entries a, b, c and d.
TRANSPOSES = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class FrameConverter:
    """For the frames of one video, of which `first` gives the size and the orientation."""

    def __init__(self, first: Any, pixel_aspect: float) -> None:
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        self._transpose = TRANSPOSES.get(tuple(np.sign((a, b, c, d))))
        self._reformatter = VideoReformatter()
        stored = Size(max(1, round(first.width * pixel_aspect)), first.height)
        self.size = Size(*stored[::-1]) if self._transpose is not None and not a else stored

    def picture(self, frame: Any, bucket: Size, background: str) -> Image.Image:
        """It may be a resized copy of `size`, but has enough pixels for a crop of `bucket`."""
        if frame.color_trc in (PQ, HLG):
            scale = min(1, max(bucket.width / self.size.width, bucket.height / self.size.height) * 2)
            signal = self._pixels(frame, "rgb48le", scale) / np.float32(65535)  # Tone mapping 4K would take seconds.
            image = Image.fromarray(tone_mapped(signal, frame.color_trc))
        else:
            has_alpha = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
            pixels = self._pixels(frame, "rgba" if has_alpha else "rgb24")
            is_combed = frame.interlaced_frame  # Its two fields show two moments, so only one is kept.
            image = flattened(Image.fromarray(pixels[::2] if is_combed else pixels), background)
        return image if self._transpose is None else image.transpose(self._transpose)

    def _pixels(self, frame: Any, format: str, scale: float = 1) -> Any:
        is_hd = frame.width > MAX_SD_SIZE[0] or frame.height > MAX_SD_SIZE[1]
        assumed = Colorspace.ITU709 if frame.colorspace == UNSPECIFIED and is_hd else None  # As players assume.
        width, height = (max(1, round(side * scale)) for side in (frame.width, frame.height))
        try:
            rgb = self._reformatter.reformat(frame, width, height, format, assumed, interpolation=EXACT, threads=1)
        except MemoryError:  # The machine's fault, not the file's.
            raise
        except FFmpegError as error:
            raise ValueError("the video's colour space is not supported; convert it to BT.709") from error
        return rgb.to_ndarray()
