"""Renders a contact sheet: a grid of a dataset's crops, each above its caption."""

import io
import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tunerd_trainer.data.reading import read_frames_in_order
from tunerd_trainer.data.samples import Crop, Sample, plain_view
from tunerd_trainer.data.sources.pairs import noun_of
from tunerd_trainer.storage.paths import Storage

MAX_CROPS, COLUMNS, STRIP_FRAMES = 48, 8, 4
SIDE, GAP, TEXT_HEIGHT = 192, 12, 64  # In pixels.
CAPTION_LINES, LINE_LENGTH = 3, 31


def draw_contact_sheet(storage: Storage, samples: Sequence[Sample]) -> bytes:
    """A PNG of evenly spaced samples. A sample's paired images are to the left of its target, and a clip is a strip."""
    cells = max(len(each.assets) - 1 + min(each.shape.frames, STRIP_FRAMES) for each in samples)
    count, columns, font = min(len(samples), MAX_CROPS // cells), max(1, COLUMNS // cells), _font()
    chosen = [samples[index * len(samples) // count] for index in range(count)]
    crops = (crop for sample in chosen for crop in plain_view(sample).crops())
    thumbnails = {
        crop: [ImageOps.contain(frame, (SIDE, SIDE)) for frame in frames]
        for crop, frames in read_frames_in_order(storage, crops, STRIP_FRAMES)
    }
    width, height = cells * (SIDE + GAP) + (cells - 1) * GAP, SIDE + TEXT_HEIGHT + GAP
    sheet = Image.new("RGB", (GAP + min(count, columns) * width, GAP + math.ceil(count / columns) * height), "#e8e8e8")
    draw = ImageDraw.Draw(sheet)
    for index, sample in enumerate(chosen):
        target, *others = plain_view(sample).crops()
        first_cell = max(len(each.assets) for each in chosen) - len(sample.assets)
        for number, crop in enumerate((*others, target), 1):
            left = GAP + index % columns * width + (first_cell + number - 1) * (SIDE + GAP)
            top = GAP + index // columns * height
            for frame, small in enumerate(thumbnails[crop]):
                sheet.paste(small, (left + frame * (SIDE + GAP) + (SIDE - small.width) // 2, top + SIDE - small.height))
            draw.text((left, top + SIDE + 2), _label(crop, sample), "#666666", font)
            role = f"{number} ->" if len(others) > 1 else "->"
            text = sample.captions[0] if crop is target else f"{noun_of(crop.asset.role)} {role}"
            line_length = LINE_LENGTH * len(thumbnails[crop])
            wrapped = textwrap.fill(text, line_length, max_lines=CAPTION_LINES, placeholder="...")
            draw.text((left, top + SIDE + 17), wrapped, "black" if crop is target else "#666666", font, spacing=3)
    sheet.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _label(crop: Crop, sample: Sample) -> str:
    label, span = f"{str(crop.asset.location).rpartition('/')[2][-20:]}  {crop.bucket}", crop.span
    if not span or span.frames == 1:
        return label
    label += f", {span.frames} frames from {span.start:.1f} to {span.start + span.frames / span.fps:.1f} s"
    starts = len(sample.clip.starts) if sample.clip else 1
    return f"{label}, one of {starts} random starts" if starts > 1 else label


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:  # Pillow's built-in font has little beyond ASCII.
        return ImageFont.load_default(12)
