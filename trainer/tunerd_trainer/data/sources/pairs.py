"""Pairs each target image, by name, with its image of another role, such as a control or a reference image."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tunerd_proto.dataset_files import IMAGE_SUFFIXES, ROLE_KEYS, folded, role_folders, split_suffix
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources.entries import Entry, Finding, Note, Skip
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import File, printable, without_upload
from tunerd_trainer.storage.paths import Storage


def paired(
    storage: Storage, findings: Iterable[Finding], dataset: DatasetSpec, field: str, role: str, folder: str
) -> Iterator[Finding]:
    """Each image in `folder` is paired with at most one target: the one with the same name and subfolders."""
    key, noun = ROLE_KEYS[role], noun_of(role)
    folder, by_name = folder.rstrip("/"), defaultdict[str, list[File]](list)
    try:
        for file in storage.walk(folder):
            if split_suffix(file.name)[1] in IMAGE_SUFFIXES:
                by_name[_stem(file.name)].append(file)
    except (FileNotFoundError, NotADirectoryError) as error:
        fix = f"Give the folder of the {noun}s."
        raise refusal("DATASET_NOT_FOUND", f"{folder} is not a folder.", fix, field=f"{field}.{key}") from error
    if folder == dataset.path.rstrip("/"):
        yield Note(f"`{key}` names the dataset's own folder, so each image is its own {noun}.")
    claims = defaultdict[File, list[Entry]](list)
    field = f"{field}.{key}"
    found = [each for each in findings if not isinstance(each, Entry) or _is_target(each, dataset, field)]
    partners = {each: _partners(each, by_name, folder) for each in found if isinstance(each, Entry)}
    for entry, files in partners.items():
        for file in files:
            claims[file].append(entry)
    for each in found:
        if not isinstance(each, Entry):
            yield each
        elif len(files := partners[each]) != 1:
            count = f"{len(files)} {noun}s" if files else f"no {noun}"
            yield Skip(str(each.location), f"the image has {count} of the same name in {printable(folder)}")
        elif _owns(each, files[0], claims[files[0]], dataset, folder):
            yield each._replace(paired=(*each.paired, (role, Entry(files[0], ()))))
        else:
            reason = f"{printable(files[0].path)} may be for another image of that name; give both the same subfolder"
            yield Skip(str(each.location), reason)


def noun_of(role: str) -> str:
    return f"{ROLE_KEYS[role].removesuffix('s')} image"


def is_paired_image(path: str, dataset: DatasetSpec) -> bool:
    """True for a file in one of the roles' folders, which may be inside the dataset's folder."""
    root = without_upload(dataset.path).rstrip("/")
    folders = (without_upload(folder).rstrip("/") for _, folder in role_folders(dataset))
    return any(without_upload(path).startswith(f"{folder}/") for folder in folders if folder != root)


def _is_target(entry: Entry, dataset: DatasetSpec, field: str) -> bool:
    if entry.column:
        reason = f"{dataset.path} embeds its images, so they have no names to pair by."
        fix = "Save them as files, or name a column of reference images in `reference_columns`."
        raise refusal("TABLE_COLUMNS", reason, fix, field=field)
    return not is_paired_image(entry.file.path, dataset)


def _partners(entry: Entry, by_name: dict[str, list[File]], folder: str) -> list[File]:
    """Returns the images whose path within `folder` is the longest suffix of the target's path."""
    own = _stem(entry.file.path)
    alike = [file for file in by_name.get(_stem(entry.file.name), ()) if own.endswith(_stem(file.path[len(folder) :]))]
    deepest = max((file.path.count("/") for file in alike), default=0)
    return [file for file in alike if file.path.count("/") == deepest]


def _owns(entry: Entry, partner: File, claimants: list[Entry], dataset: DatasetSpec, folder: str) -> bool:
    """If targets in several folders match `partner`, it belongs to the one with exactly the same relative path."""
    is_alone = len({_stem(each.file.path) for each in claimants}) == 1
    own = entry.file.path.removeprefix(dataset.path.rstrip("/"))
    return is_alone or _stem(own) == _stem(partner.path.removeprefix(folder))


def _stem(path: str) -> str:
    return folded(split_suffix(path)[0])
