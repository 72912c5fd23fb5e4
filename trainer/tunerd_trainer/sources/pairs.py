"""Pairs each image with its conditioning image, by name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tunerd_proto.dataset_names import IMAGE_SUFFIXES, split_suffix
from tunerd_proto.v1.spec_pb2 import DatasetSpec
from tunerd_trainer.problems import refusal
from tunerd_trainer.sources.entries import Entry, Finding, Skip
from tunerd_trainer.storage.interface import File, printable, without_upload
from tunerd_trainer.storage.paths import Storage, folded


def paired(storage: Storage, findings: Iterable[Finding], dataset: DatasetSpec, field: str) -> Iterator[Finding]:
    """A conditioning image goes to one image: the one with its name, and below any folders that it lies in."""
    folder, by_name = dataset.conditioning.rstrip("/"), defaultdict[str, list[File]](list)
    try:
        for file in storage.walk(folder):
            if split_suffix(file.name)[1] in IMAGE_SUFFIXES:
                by_name[_stem(file.name)].append(file)
    except (FileNotFoundError, NotADirectoryError) as error:
        fix = "Give the folder of the conditioning images."
        raise refusal("DATASET_NOT_FOUND", f"{folder} is not a folder.", fix, field=f"{field}.conditioning") from error
    claims = defaultdict[File, list[Entry]](list)
    found = [each for each in findings if not isinstance(each, Entry) or _is_target(each, dataset, field)]
    partners = {each: _partners(each, by_name, folder) for each in found if isinstance(each, Entry)}
    for entry, files in partners.items():
        for file in files:
            claims[file].append(entry)
    for each in found:
        if not isinstance(each, Entry):
            yield each
        elif len(files := partners[each]) != 1:
            count = f"{len(files)} conditioning images" if files else "no conditioning image"
            yield Skip(str(each.location), f"it has {count} of its name in {printable(folder)}")
        elif _owns(each, files[0], claims[files[0]], dataset):
            yield each._replace(conditioning=files[0])
        else:
            reason = f"{printable(files[0].path)} may be for another image of that name; give both the same subfolder"
            yield Skip(str(each.location), reason)


def _is_target(entry: Entry, dataset: DatasetSpec, field: str) -> bool:
    """False for a conditioning image, whose folder may lie within the dataset's."""
    if entry.column:
        reason, fix = f"{dataset.path} holds the images themselves, so they have no names.", "Save them as files."
        raise refusal("TABLE_COLUMNS", reason, fix, field=f"{field}.conditioning")
    folder = dataset.conditioning.rstrip("/")
    return not without_upload(entry.file.path).startswith(without_upload(f"{folder}/")) or folder == dataset.path


def _partners(entry: Entry, by_name: dict[str, list[File]], folder: str) -> list[File]:
    """The conditioning images whose paths in `folder` are the longest that end the image's own."""
    own = _stem(entry.file.path)
    alike = [file for file in by_name.get(_stem(entry.file.name), ()) if own.endswith(_stem(file.path[len(folder) :]))]
    deepest = max((file.path.count("/") for file in alike), default=0)
    return [file for file in alike if file.path.count("/") == deepest]


def _owns(entry: Entry, partner: File, claimants: list[Entry], dataset: DatasetSpec) -> bool:
    """Of images in several folders, it is for the one whose whole path in the dataset it has."""
    is_alone = len({_stem(each.file.path) for each in claimants}) == 1
    own = entry.file.path.removeprefix(dataset.path.rstrip("/"))
    return is_alone or _stem(own) == _stem(partner.path.removeprefix(dataset.conditioning.rstrip("/")))


def _stem(path: str) -> str:
    return folded(split_suffix(path)[0])
