"""Lays out the demo's generated images as one contact sheet."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

CELL, GAP, MARGIN, LABEL = 64, 4, 16, 30


def draw_sheet(sections: Mapping[str, Path], columns: Sequence[str], path: Path) -> None:
    """Each section is a title and a folder of images, laid out in rows under the headings `columns`."""
    files = {title: sorted(folder.glob("*.png")) for title, folder in sections.items()}
    pitch = CELL + GAP
    heights = {title: LABEL + -(-len(images) // len(columns)) * pitch for title, images in files.items()}
    top = MARGIN + 4 * GAP if any(columns) else 0
    sheet = Image.new("RGB", (2 * MARGIN + len(columns) * pitch - GAP, top + MARGIN + sum(heights.values())), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for column, word in enumerate(columns):
        pen.text((MARGIN + column * pitch + CELL / 2, MARGIN), word, "dimgray", font, anchor="ma")
    for title, images in files.items():
        pen.text((MARGIN, top + LABEL - GAP), title, "black", font, anchor="ld")
        for index, file in enumerate(images):
            row, column = divmod(index, len(columns))
            with Image.open(file) as image:
                sheet.paste(image.resize((CELL, CELL)), (MARGIN + column * pitch, top + LABEL + row * pitch))
        top += heights[title]
    sheet.save(path)
