"""The results of listing a dataset: entries, skipped images and notes."""

from collections.abc import Sequence
from typing import NamedTuple

from tunerd_trainer.storage.interface import File, printable


class Location(NamedTuple):
    """An image file, or a cell of a table."""

    path: str
    row: int = 0  # Counted from 1, as the user sees the table. 0 for an image file.
    column: str = ""

    def __str__(self) -> str:
        return printable(f"{self.path}, row {self.row}" if self.row else self.path)


class Entry(NamedTuple):
    file: File  # The image, or the table that contains it.
    captions: tuple[str, ...] | File  # The caption variants, or the caption file.
    repeats: int = 1
    row: int = 0
    column: str = ""
    paired: tuple[tuple[str, "Entry"], ...] = ()  # The paired images, each with its role. They have no captions.

    @property
    def location(self) -> Location:
        return Location(self.file.path, self.row, self.column)

    def with_paired(self, role: str, file: File) -> "Entry":
        return self._replace(paired=(*self.paired, (role, Entry(file, ()))))


class Skip(NamedTuple):
    name: str
    reason: str  # Completes "NAME is skipped: ...".


class Note(NamedTuple):
    text: str  # Tells the user about something that was assumed or ignored.


class Ignored(NamedTuple):
    """A file that is not a target. A note names it, unless it is paired with one."""

    file: File
    note: str


Finding = Entry | Skip | Note | Ignored


def first_few(names: Sequence[str]) -> str:
    return printable(", ".join(names[:5])) + (f" and {len(names) - 5:,} more" if names[5:] else "")
