"""Renders a contact sheet: a grid of a dataset's crops, each above its caption."""

import io
import math
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tunerd_trainer.data.reading import read_crops
from tunerd_trainer.data.samples import Sample, plain_view
from tunerd_trainer.storage.paths import Storage

MAX_CROPS, COLUMNS = 48, 8
SIDE, GAP, TEXT_HEIGHT = 192, 12, 64  # In pixels.
CAPTION_LINES, LINE_LENGTH = 3, 31


def draw_contact_sheet(storage: Storage, samples: Sequence[Sample]) -> bytes:
    """A PNG of evenly spaced samples."""
    count, font = min(len(samples), MAX_CROPS), _font()
    chosen = sorted(samples[index * len(samples) // count] for index in range(count))
    width, height = SIDE + GAP, SIDE + TEXT_HEIGHT + GAP
    sheet = Image.new("RGB", (GAP + min(count, COLUMNS) * width, GAP + math.ceil(count / COLUMNS) * height), "#e8e8e8")
    draw = ImageDraw.Draw(sheet)
    crops = read_crops(storage, [plain_view(sample).crops()[0] for sample in chosen])
    for index, (sample, crop) in enumerate(zip(chosen, crops, strict=True)):
        left, top = GAP + index % COLUMNS * width, GAP + index // COLUMNS * height
        small = ImageOps.contain(crop, (SIDE, SIDE))
        sheet.paste(small, (left + (SIDE - small.width) // 2, top + SIDE - small.height))
        label = f"{str(sample.target.location).rpartition('/')[2][-20:]}  {sample.bucket}"
        caption = textwrap.fill(sample.captions[0], LINE_LENGTH, max_lines=CAPTION_LINES, placeholder="...")
        draw.text((left, top + SIDE + 2), label, "#666666", font)
        draw.text((left, top + SIDE + 17), caption, "black", font, spacing=3)
    sheet.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11)
    except OSError:  # Pillow's built-in font has little beyond ASCII.
        return ImageFont.load_default(12)
