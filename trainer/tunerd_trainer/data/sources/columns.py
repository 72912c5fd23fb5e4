"""Decides what each column of a table is for."""

from collections.abc import Sequence
from itertools import islice

from tunerd_proto.dataset_files import CONTROL, MASK, REFERENCE, VIDEO_SUFFIXES, role_columns
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources.cells import bytes_in, cell_of, name_in, normalized
from tunerd_trainer.data.sources.entries import Table
from tunerd_trainer.data.sources.formats import KEYED_ROWS
from tunerd_trainer.data.sources.pairs import COLUMN_KEYS
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import File, printable

IMAGE_COLUMNS = (
    *("image", "images", "img", "file_name", "file", "path", "file_path", "image_path", "img_path", "image_file"),
    *("image_name", "image_file_name", "image_bytes", "jpg", "png", "webp", "file_names"),
)
VIDEO_COLUMNS = ("video", "videos", "video_path", "video_file", "clip", "mp4")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "prompts", "description")
# For each key, groups of usual names. A group counts only if the table has no column from an earlier one:
# img2dataset, for one, writes each caption under both `caption` and `txt`.
USUAL_COLUMNS: dict[str, list[tuple[str, ...]]] = {
    "image_column": [IMAGE_COLUMNS, VIDEO_COLUMNS],
    "caption_column": [CAPTION_COLUMNS, ("txt",), ("tags",)],
}
# In a Hugging Face imagefolder, the column `x_file_name` names the images of the feature `x`.
FILE_NAME = "filename"
USUAL_PAIRED = {
    CONTROL: ("conditioning", "conditioningimage", "controlimage", "controlpath", "hint"),
    MASK: ("mask", "maskimage", "maskpath"),
    REFERENCE: ("referenceimage", "inputimage", "originalimage", "sourceimage"),
}


def is_image_column(column: str, given: str) -> bool:
    names = (
        [normalized(given), normalized(given) + FILE_NAME]
        if given
        else map(normalized, (*IMAGE_COLUMNS, *VIDEO_COLUMNS))
    )
    return normalized(column) in names


def column_for(table: Table, file: File, key: str, given: str, field: str) -> str:
    """The column that the dataset's `key` names, or else the only one with a usual name."""
    if given and table.columns.count(given) == 1:
        return given
    groups = [(given,), (given + FILE_NAME,)] if given else USUAL_COLUMNS.get(key, [])
    if key == "image_column" and not given:
        groups = [*groups, tuple(column for column in table.columns if normalized(column).endswith(FILE_NAME))]
    matches = ([each for each in table.columns if normalized(each) in map(normalized, group)] for group in groups)
    found = next(filter(None, matches), list[str]())
    # The rows of a JSON table may spell one key in several ways.
    if len(set(map(normalized, found))) == 1 and len(found) == len(set(found)):
        return found[0]
    what, value = key.partition("_")[0], "'[FIRST, SECOND]'" if key == "reference_columns" else "NAME"
    if key == "caption_column" and not found and "label" in table.columns:
        value = "label"
    columns = ", ".join(repr(column[:40]) for column in (found or table.columns)[:12]) or "none"
    state = f"several columns that may contain the {what}s" if found else f"no {given or what} column among its columns"
    other = f", or give one caption for all with --set {field}.caption='a photo of ...'" if what == "caption" else ""
    fix = f"Name one with --set {field}.{key}={value}{other}."
    raise refusal("TABLE_COLUMNS", f"{printable(file.path)} has {state}: {columns}.", fix, field=f"{field}.{key}")


def target_column(table: Table, file: File, dataset: DatasetSpec, field: str) -> str:
    """For a video model, a column of videos wins over one of images, which are probably their thumbnails."""
    given = dataset.image_column
    if dataset.frames and not given:
        usual = [each for each in table.columns if is_image_column(each, "")]
        videos = [each for each in usual if _has_videos(table, each)]
        given = videos[0] if len(videos) == 1 else ""
    return column_for(table, file, "image_column", given, field)


def _has_videos(table: Table, column: str) -> bool:
    """By its first cells, since a column named `video` or `clip` may hold only an id."""
    cells = (cell_of(row, column) for _, row in islice(table.rows([column]), KEYED_ROWS) if not isinstance(row, str))
    is_named_so = normalized(column) in map(normalized, VIDEO_COLUMNS)
    suffixes = (*VIDEO_SUFFIXES, ".gif") if is_named_so else VIDEO_SUFFIXES
    return any(is_named_so if bytes_in(cell) else name_in(cell).lower().endswith(suffixes) for cell in cells)


def paired_columns(table: Table, file: File, dataset: DatasetSpec, field: str) -> list[tuple[str, str]]:
    """The role and the name of each column of paired images that the dataset asks for."""
    return [(role, column_for(table, file, COLUMN_KEYS[role], given, field)) for role, given in role_columns(dataset)]


def unused_image_columns(table: Table, used: Sequence[str]) -> dict[str, str]:
    """The other columns whose names say that they hold images, each with the dataset key that would use it."""
    keys = {name: COLUMN_KEYS[role] for role, names in USUAL_PAIRED.items() for name in names}
    names = {column: normalized(column) for column in table.columns if normalized(column) not in map(normalized, used)}
    return {
        column: keys.get(name.removesuffix(FILE_NAME), COLUMN_KEYS[REFERENCE])
        for column, name in names.items()
        if name in keys or (name.endswith(FILE_NAME) and name != FILE_NAME)
    }


def is_kohya_metadata(table: Table, image: str, caption: str) -> bool:
    """In kohya's JSON and JSON Lines files, an image's text is its `caption` followed by its `tags`."""
    return caption in ("caption", "tags") and (table.is_by_name or (table.is_json and image == "image_path"))
