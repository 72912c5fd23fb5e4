"""Renders a contact sheet: a grid of a dataset's crops, each above its caption."""

import io
import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tunerd_trainer.data.reading import read_in_order
from tunerd_trainer.data.samples import Sample, plain_view
from tunerd_trainer.data.sources.pairs import noun_of
from tunerd_trainer.storage.paths import Storage

MAX_CROPS, COLUMNS = 48, 8
SIDE, GAP, TEXT_HEIGHT = 192, 12, 64  # In pixels.
CAPTION_LINES, LINE_LENGTH = 3, 31


def draw_contact_sheet(storage: Storage, samples: Sequence[Sample]) -> bytes:
    """A PNG of evenly spaced samples. A sample's references or control image are to the left of its target."""
    cells = max(len(sample.assets) for sample in samples)
    count, columns, font = min(len(samples), MAX_CROPS // cells), max(1, COLUMNS // cells), _font()
    chosen = [samples[index * len(samples) // count] for index in range(count)]
    crops = (crop for sample in chosen for crop in plain_view(sample).crops())
    thumbnails = {crop: ImageOps.contain(image, (SIDE, SIDE)) for crop, image in read_in_order(storage, crops)}
    width, height = cells * (SIDE + GAP) + (cells - 1) * GAP, SIDE + TEXT_HEIGHT + GAP
    sheet = Image.new("RGB", (GAP + min(count, columns) * width, GAP + math.ceil(count / columns) * height), "#e8e8e8")
    draw = ImageDraw.Draw(sheet)
    for index, sample in enumerate(chosen):
        target, *others = plain_view(sample).crops()
        for cell, crop in enumerate((*others, target), cells - len(sample.assets)):
            left, top = GAP + index % columns * width + cell * (SIDE + GAP), GAP + index // columns * height
            small, label = thumbnails[crop], f"{str(crop.asset.location).rpartition('/')[2][-20:]}  {crop.bucket}"
            sheet.paste(small, (left + (SIDE - small.width) // 2, top + SIDE - small.height))
            draw.text((left, top + SIDE + 2), label, "#666666", font)
            number = f" {cell + len(sample.assets) - cells + 1}" if len(others) > 1 else ""
            text = sample.captions[0] if crop is target else f"{noun_of(crop.asset.role)}{number} ->"
            wrapped = textwrap.fill(text, LINE_LENGTH, max_lines=CAPTION_LINES, placeholder="...")
            draw.text((left, top + SIDE + 17), wrapped, "black" if crop is target else "#666666", font, spacing=3)
    sheet.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:  # Pillow's built-in font has little beyond ASCII.
        return ImageFont.load_default(12)
