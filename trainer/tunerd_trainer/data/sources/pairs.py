"""Pairs each target image, by name, with its image of another role, such as a control image or a mask."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tunerd_proto.dataset_files import (
    ALPHA,
    CONTROL,
    IMAGE_SUFFIXES,
    MASK,
    MEDIA_SUFFIXES,
    REFERENCE,
    ROLE_KEYS,
    folded,
    role_folders,
    sidecar_mask_of,
    split_suffix,
)
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources.entries import Entry, Finding, Ignored, Note, Skip, first_few
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import File, printable, without_upload
from tunerd_trainer.storage.paths import Storage

NOUNS = {CONTROL: "conditioning image", REFERENCE: "reference image", MASK: "mask", ALPHA: "alpha channel"}
COLUMN_KEYS = {CONTROL: "conditioning_column", REFERENCE: "reference_columns", MASK: "mask_column"}
# What tools append to the target's name, as in fox-masklabel.png, fox_mask.png or fox.depth.jpg.
CONTROL_LABEL = re.compile(r"[-_.](condlabel|cond|conditioning|control|canny|depth|edges?|line|pose)$")
MASK_LABEL = re.compile(r"[-_.](masklabel|(sapiens2_)?mask)$")
LABELS = {CONTROL: CONTROL_LABEL, REFERENCE: CONTROL_LABEL, MASK: MASK_LABEL}
NUMBER = re.compile(r"_(\d{1,4})$")  # musubi-tuner numbers a target's control images: fox_0.png, fox_1.png.
USUAL_FOLDERS = {
    MASK: re.compile(r"/masks?/"),
    CONTROL: re.compile(r"/(conditioning|controls?|canny|depth|edges)([-_ ]images)?/"),
}


class Candidate(NamedTuple):
    file: File
    stem: str  # The folded path of its target within the role's folder, with a leading slash and no suffix.
    is_labelled: bool = False
    number: int | None = None


def paired(
    storage: Storage, findings: Iterable[Finding], dataset: DatasetSpec, field: str, role: str, folder: str
) -> Iterator[Finding]:
    """Each image in `folder` is paired with at most one target: the one with the same name and subfolders."""
    key, noun, folder = ROLE_KEYS[role], noun_of(role), folder.rstrip("/")
    files = _images_in(storage, folder, noun, f"{field}.{key}")
    found = [each for each in findings if not isinstance(each, Entry) or _is_target(each, dataset, field, role)]
    if folder != dataset.path.rstrip("/"):
        names = {_stem(each.file.name) for each in found if isinstance(each, Entry)}
        candidates = [_candidate(file, folder, role, _stem(file.name) in names) for file in files]
    elif candidates := _labelled_among(files, folder, role):
        labelled = {each.file for each in candidates}
        found = [each for each in found if not isinstance(each, Entry) or each.file not in labelled]
    else:
        yield Note(f"`{key}` names the dataset's own folder, so each image is its own {noun}.")
        candidates = [_candidate(file, folder, role, True) for file in files]
    by_name, claims = defaultdict[str, list[Candidate]](list), defaultdict[Candidate, list[Entry]](list)
    for candidate in candidates:
        by_name[candidate.stem.rpartition("/")[2]].append(candidate)
    partners = {each: _partners(each, by_name) for each in found if isinstance(each, Entry)}
    for entry, alike in partners.items():
        for candidate in alike:
            claims[candidate].append(entry)
    for each in found:
        if not isinstance(each, Entry):
            yield each
        elif len(alike := partners[each]) != 1 or alike[0].number:  # A lone fox_1.png may be another target's.
            yield Skip(str(each.location), _why_unpaired(each, alike, role, folder))
        elif _owns(each, alike[0], claims[alike[0]], dataset):
            yield each.with_paired(role, alike[0].file)
        else:
            reason = "may be for another image of that name; give both the same subfolder"
            yield Skip(str(each.location), f"{printable(alike[0].file.path)} {reason}")


def with_sidecar_masks(storage: Storage, findings: Iterable[Finding], root: str) -> Iterator[Finding]:
    """Pairs each image with the mask that OneTrainer saves beside it, if it has one."""
    masked, unmasked = 0, []
    for each in findings:
        if not isinstance(each, Entry) or each.column:
            yield each
        elif mask := storage.find(sidecar_mask_of(each.file.path), root):
            masked += 1
            yield each.with_paired(MASK, mask)
        else:
            unmasked.append(each.file.name)
            yield each
    if masked:
        yield Note(f"Images whose -masklabel.png file is their loss mask (see `sidecar_masks`): {masked:,}.")
    if masked and unmasked:
        yield Note(f"Images that are trained on whole, since they have no -masklabel.png file: {first_few(unmasked)}.")


def unclaimed_partners(images: Sequence[File], root: str) -> Iterator[Ignored]:
    """The images that are named as the masks, or the control images, of most of the others."""
    stems = [_stem(image.path[len(root) :]) for image in images]
    found = {
        role: {index for index, stem in enumerate(stems) if LABELS[role].search(stem) or folder.search(stem)}
        for role, folder in USUAL_FOLDERS.items()
    }
    suspects = set[int]().union(*found.values())
    targets = [stem.rpartition("/")[2] for index, stem in enumerate(stems) if suspects and index not in suspects]
    names = set(targets)
    for role, indexes in found.items():
        twins = [index for index in sorted(indexes) if LABELS[role].sub("", stems[index]).rpartition("/")[2] in names]
        if 2 * len(twins) > len(targets):
            note = f"Ignored, since they are named as the other images' {noun_of(role)}s (see `{ROLE_KEYS[role]}`)"
            yield from (Ignored(images[index], note) for index in twins)


def _labelled_among(files: Sequence[File], folder: str, role: str) -> list[Candidate]:
    """The images in `folder` whose name is that of another one there, with the role's label."""
    stems = {_stem(file.path[len(folder) :]) for file in files}
    candidates = (_candidate(file, folder, role, False) for file in files if LABELS[role].search(_stem(file.name)))
    return [each for each in candidates if each.stem in stems]


def noun_of(role: str) -> str:
    return NOUNS[role]


def is_paired_image(path: str, dataset: DatasetSpec) -> bool:
    """True for a file in one of the roles' folders, which may be inside the dataset's folder."""
    root = without_upload(dataset.path).rstrip("/")
    folders = (without_upload(folder).rstrip("/") for _, folder in role_folders(dataset))
    return any(without_upload(path).startswith(f"{folder}/") for folder in folders if folder != root)


def _images_in(storage: Storage, folder: str, noun: str, field: str) -> list[File]:
    try:
        return [file for file in storage.walk(folder) if split_suffix(file.name)[1] in IMAGE_SUFFIXES]
    except (FileNotFoundError, NotADirectoryError) as error:
        fix = f"Give the folder of the {noun}s."
        raise refusal("DATASET_NOT_FOUND", f"{folder} is not a folder.", fix, field=field) from error


def _is_target(entry: Entry, dataset: DatasetSpec, field: str, role: str) -> bool:
    if entry.column:
        reason = f"{dataset.path} embeds its images, so they have no names to pair by."
        fix = f"Save them as files, or name a column of {noun_of(role)}s in `{COLUMN_KEYS[role]}`."
        raise refusal("TABLE_COLUMNS", reason, fix, field=f"{field}.{ROLE_KEYS[role]}")
    return not is_paired_image(entry.file.path, dataset)


def _candidate(file: File, folder: str, role: str, has_targets_name: bool) -> Candidate:
    stem = own = _stem(file.path[len(folder) :])
    if not has_targets_name:
        stem = LABELS[role].sub("", stem).replace("/_controls/", "/")
        stem = _stem(stem) if stem.endswith(MEDIA_SUFFIXES) else stem  # As in fox.jpg.png.
        if stem == own and role != MASK and (number := NUMBER.search(stem)):
            return Candidate(file, stem[: number.start()], number=int(number[1]))
    return Candidate(file, stem, stem != own)


def _partners(entry: Entry, by_name: dict[str, list[Candidate]]) -> list[Candidate]:
    """Those whose path within their folder is the longest suffix of the target's path.

    The plain name is preferred to one with a label, and that to one with a number.
    """

    def closeness(each: Candidate) -> tuple[int, bool, bool]:
        return len(each.stem), each.number is None, not each.is_labelled

    own = _stem(entry.file.path)
    alike = [each for each in by_name.get(_stem(entry.file.name), ()) if own.endswith(each.stem)]
    best = max(map(closeness, alike), default=None)
    return [each for each in alike if closeness(each) == best]


def _why_unpaired(entry: Entry, alike: Sequence[Candidate], role: str, folder: str) -> str:
    noun, names = noun_of(role), first_few([each.file.name for each in alike])
    if not alike:
        return f"the image has no {noun} of the same name in {printable(folder)}"
    if alike[0].number is None:
        return f"the image has {len(alike)} {noun}s of the same name in {printable(folder)}; keep one of {names}"
    fix = "put each in a folder of its own, list those in `references`," if role == REFERENCE else "keep one,"
    found = f"the image's {noun}s in {printable(folder)} are numbered ({names}), and a folder holds one for each image"
    return f"{found}; {fix} and name it as {printable(entry.file.name)}"


def _owns(entry: Entry, partner: Candidate, claimants: list[Entry], dataset: DatasetSpec) -> bool:
    """If targets in several folders match `partner`, it belongs to the one with exactly the same relative path."""
    is_alone = len({_stem(each.file.path) for each in claimants}) == 1
    return is_alone or _stem(entry.file.path.removeprefix(dataset.path.rstrip("/"))) == partner.stem


def _stem(path: str) -> str:
    return folded(split_suffix(path)[0])
