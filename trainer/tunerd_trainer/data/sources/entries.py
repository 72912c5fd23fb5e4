"""What listing a dataset finds."""

from typing import NamedTuple

from tunerd_trainer.storage.interface import File, printable


class Location(NamedTuple):
    """An image file, or a cell of a table."""

    path: str
    row: int = 0  # As people count them in that table, from 1.
    column: str = ""

    def __str__(self) -> str:
        return printable(f"{self.path}, row {self.row}" if self.row else self.path)


class Entry(NamedTuple):
    file: File  # The image, or the table that holds it.
    captions: tuple[str, ...] | File  # Its variants, or the file that holds the one.
    repeats: int = 1
    row: int = 0
    column: str = ""
    paired: tuple[tuple[str, File], ...] = ()  # Its other images, each with its role.

    @property
    def location(self) -> Location:
        return Location(self.file.path, self.row, self.column)


class Skip(NamedTuple):
    name: str
    reason: str  # Completes "It is skipped: ...".


class Note(NamedTuple):
    """Something that was assumed or passed over."""

    text: str


Finding = Entry | Skip | Note
