"""Reads the tables that lie in a folder of images."""

import posixpath
import re
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

from tunerd_proto.dataset_files import is_metadata_table, reads_captions, split_suffix
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources.contents import Contents
from tunerd_trainer.data.sources.entries import Entry, Finding, Ignored
from tunerd_trainer.data.sources.tables import list_table
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.storage.interface import File
from tunerd_trainer.storage.paths import Storage

# Each of kohya's scripts adds to the file of the one before, so the last stage is the most complete.
KOHYA_STAGES = ("meta_lat", "meta_clean", "meta_cap_dd", "meta_")
TRIED_TABLES = 3


@dataclass
class Metadata:
    listed: dict[str, Entry] = field(default_factory=dict)  # The entries of image files, by path.
    rest: list[Finding] = field(default_factory=list)
    unread: list[File] = field(default_factory=list)  # The tables that are about something else.
    contested: list[File] = field(default_factory=list)  # The images to which two tables give different captions.


def metadata_tables(contents: Contents) -> list[File]:
    def stage(table: File) -> int:
        return next((index for index, name in enumerate(KOHYA_STAGES) if table.name.lower().startswith(name)), -1)

    return sorted((table for table in contents.tables if table.size and is_metadata_table(table.name)), key=stage)


def read_metadata(storage: Storage, contents: Contents, dataset: DatasetSpec, field: str) -> Metadata:
    found, errors = Metadata(), []
    gives_captions = reads_captions(dataset) and dataset.captions == "auto"
    read = set()
    for table in metadata_tables(contents):
        try:
            findings = _list_beside_images(storage, table, contents, dataset, field)
        except ProblemError as error:
            if error.retryable or (gives_captions and error.problems[0].code != "TABLE_COLUMNS"):
                raise
            errors.append(error)
            continue
        if not gives_captions:  # The table still tells which images are not targets.
            found.rest += (each for each in findings if isinstance(each, Ignored))
        elif findings and (not contents.captions or any(isinstance(each, Entry) for each in findings)):
            read.add(table)
            for each in findings:
                if not isinstance(each, Entry) or each.row:
                    found.rest.append(each)
                elif found.listed.setdefault(each.file.path, each).captions != each.captions:
                    found.contested.append(each.file)
    if errors and gives_captions and not read and not contents.captions:
        raise errors[0]
    found.unread = [table for table in contents.tables if table not in read]
    return found


def usable_table(storage: Storage, contents: Contents, dataset: DatasetSpec, field: str) -> File | None:
    """A table in the folder that would work as the dataset's path."""
    stems = {split_suffix(image.path)[0] for image in contents.images}
    tables = [table for table in contents.tables if split_suffix(table.path)[0] not in stems]
    for table in sorted(tables, key=lambda table: not re.search("train|caption", table.name))[:TRIED_TABLES]:
        with suppress(ProblemError, OSError):
            if any(isinstance(each, Entry) for each in list_table(storage, table, dataset, field)):
                return table
    return None


def _list_beside_images(
    storage: Storage, table: File, contents: Contents, dataset: DatasetSpec, field: str
) -> list[Finding]:
    """kohya's metadata lies beside the folder of the images, and names them without it."""
    findings = list(list_table(storage, table, dataset, field))
    if dataset.image_folder or any(isinstance(each, Entry) for each in findings):
        return findings
    folders = {posixpath.dirname(image.path) for image in contents.images}
    if len(folders) > 1 or not (folder := folders.pop()).startswith(f"{posixpath.dirname(table.path)}/"):
        return findings
    within = copy(dataset)
    within.image_folder = folder
    return list(list_table(storage, table, within, field))
