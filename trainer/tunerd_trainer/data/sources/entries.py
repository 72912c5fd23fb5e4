"""What a listing is made of: tables as they are read, entries, skipped images and notes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunerd_proto.dataset_files import is_tar
from tunerd_trainer.storage.interface import File, printable

FRAME_FOLDER = -1  # The `row` of a folder whose images are one video's frames.

Row = tuple[int, Mapping[str, Any] | str]  # The row's number, and its cells or an error message.


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Callable[[Sequence[str]], Iterable[Row]]  # Each row has at least the requested columns.
    unit: str = "line"
    encoding: str = "utf-8"
    is_json: bool = False  # Then each row has all its cells, also those that `columns` lacks.
    is_by_name: bool = False  # A JSON object whose keys name the images.


class Location(NamedTuple):
    """An image file, a cell of a table, or a member of a tar shard, whose `row` is its offset and `column` its name."""

    path: str
    row: int = 0  # Counted from 1, as the user sees the table. 0 for an image file, or `FRAME_FOLDER`.
    column: str = ""

    @property
    def is_frame_folder(self) -> bool:
        return self.row == FRAME_FOLDER

    def __str__(self) -> str:
        if self.column and is_tar(self.path):
            return printable(f"{self.path}/{self.column}")
        return printable(f"{self.path}, row {self.row}" if self.row > 0 else self.path)


class Entry(NamedTuple):
    file: File  # The image, or the table or shard that contains it.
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


class Shards(NamedTuple):
    """Tar, Parquet or Arrow files that are one dataset together, and have not been opened yet."""

    files: list[File]


Finding = Entry | Skip | Note | Ignored


def first_few(names: Sequence[str]) -> str:
    return printable(", ".join(names[:5])) + (f" and {len(names) - 5:,} more" if names[5:] else "")
