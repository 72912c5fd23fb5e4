"""Refuses a layout that cannot be read as it is. Each refusal names what was found, and what would work."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from tunerd_proto.dataset_files import (
    ARCHIVE,
    OLD_SAMPLE,
    READ_ARCHIVE,
    SHARD,
    TAR_SHARD,
    URL,
    USUAL_CAPTION_SUFFIXES,
    VIDEO_SUFFIXES,
    is_tar,
    split_suffix,
    target_suffixes,
)
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.data.sources.contents import Contents
from tunerd_trainer.data.sources.entries import first_few
from tunerd_trainer.problems import ProblemError, fixable, refusal
from tunerd_trainer.storage.interface import File, printable

# Excludes a year, as in 2023_holiday, and a zero-padded number, as in 01_intro.
KOHYA_FOLDER = re.compile(r"/([1-9]\d{0,2})_([^/]+)(?=/)")
CLASS_FOLDER = re.compile(r"(reg|regs|regulari[sz]ation|class)([-_ ].*)?", re.IGNORECASE)
UNPACK = {".zip": "python3 -m zipfile -e {0} {1}", ".7z": "7z x {0} -o{1}", ".rar": "unrar x {0} {1}/"}
UNTAR = "mkdir -p {1} && tar -xf {0} -C {1}"


def kohya_project(contents: Contents, dataset: DatasetSpec, field: str, *, has_captions: bool) -> ProblemError | None:
    """kohya_ss keeps the subject in `img/5_name`, class images in `reg/1_name`, and its results in `model`."""
    root = dataset.path.rstrip("/")
    below = (image.path[len(root) + 1 :].partition("/") for image in contents.images)
    parents = list(dict.fromkeys(parent for parent, _, rest in below if KOHYA_FOLDER.match(f"/{rest}")))
    classes = [parent for parent in parents if CLASS_FOLDER.fullmatch(parent)]
    subjects = [parent for parent in parents if parent not in classes and not KOHYA_FOLDER.match(f"/{parent}/")]
    has_samples = any(OLD_SAMPLE.search(file.path[len(root) :]) for file in contents.auxiliary)
    if not dataset.folder_repeats or not subjects or (has_captions and not classes and not has_samples):
        return None
    found = f"its subject in {first_few(subjects)}" + (f" and class images in {first_few(classes)}" if classes else "")
    reason = f"{printable(root)} is a kohya project, with {found}."
    key, _, number = field.rstrip("]").rpartition("[")
    first, *others = subjects + (classes if key == "datasets" else [])
    overrides = [f"{field}.path={printable(f'{root}/{first}')}"]
    for index, folder in enumerate(others, int(number) + 1):
        settings = [f"path={printable(f'{root}/{folder}')}", f"resolution={dataset.resolution}"]
        overrides += (f"{key}[{index}].{each}" for each in settings)
        overrides += [f"{key}[{index}].prior_preservation=1"] if folder in classes else []
    problem = fixable("DATASET_UNUSABLE", f"{field}.path", reason, overrides)
    if others:  # Applied blindly, they would change a dataset that already has the next number.
        problem.ClearField("overrides")
        problem.fix = f"Make each a dataset, numbered after any others in the spec: {problem.fix}"
    return ProblemError([problem])


def several_configurations(shards: Sequence[File], root: str, field: str) -> ProblemError | None:
    """A Hugging Face repository keeps each configuration in a folder. They are often copies of the same images."""
    folders = list(dict.fromkeys(each.path.rpartition("/")[0] for each in shards if SHARD.search(each.name)))
    if len(folders) < 2:
        return None
    names = first_few([folder[len(root) + 1 :] or "." for folder in folders])
    reason = f"{printable(root)} has several Hugging Face configurations or splits: {names}. Each is its own dataset."
    fixes = [[f"{field}.path={printable(folder)}"] for folder in folders if folder != root]
    return ProblemError([fixable("DATASET_UNUSABLE", f"{field}.path", reason, *fixes[:3])])


def packed(archives: Sequence[File], path: str, field: str) -> ProblemError:
    """`path` is the one archive, or the folder that has them."""
    first, shards = archives[0], all(TAR_SHARD.search(each.name) and not is_tar(each.name) for each in archives)
    kind = "compressed WebDataset shards" if shards else "archives"
    found = f"holds {kind} ({first_few([each.name for each in archives])})"
    if first.path == path:
        found = "is a compressed WebDataset shard" if shards else "is a compressed archive other than a ZIP file"
    reason, source = f"{printable(path)} {found}, which cannot be read in place.", printable(first.path)
    target = ARCHIVE.sub("", source)
    ending = source.removeprefix(target)
    command = UNPACK.get(ending.lower(), UNTAR)
    if shards:  # Each stays a shard.
        folder = shlex.quote(source.rpartition("/")[0])
        command, target = f"gunzip {shlex.quote(source) if first.path == path else f'{folder}/*{ending}'}", source[:-3]
    elif len(archives) > 1:  # A folder for each, since two archives may hold the same name.
        pattern = f"{shlex.quote(source.rpartition('/')[0])}/*{ending}"
        command = f"for f in {pattern}; do " + command.format('"$f"', f'"${{f%{ending}}}"') + "; done"
    else:
        command = command.format(shlex.quote(source), shlex.quote(target))
    fix = ("Decompress" if shards else "Unpack the images and captions") + (
        "" if URL.match(source) else f" with `{command}`"
    )
    if first.path == path:
        fix += f", then --set {shlex.quote(f'{field}.path={target}')}"
    elif len(archives) == 1 and READ_ARCHIVE.search(first.name):
        fix += f", or read the archive alone with --set {shlex.quote(f'{field}.path={source}')}"
    return refusal("DATASET_EMPTY", reason, fix, field=f"{field}.path")


def no_images(contents: Contents, dataset: DatasetSpec, table: File | None, field: str) -> ProblemError:
    """`table` is one in the folder that names or embeds images."""
    root = dataset.path.rstrip("/")
    if count := len(contents.passed_over):
        reason = f"{printable(root)} has no image of its own, and `subfolders: false` passes over {count:,} below it."
        return ProblemError([fixable("DATASET_EMPTY", f"{field}.subfolders", reason, [f"{field}.subfolders=true"])])
    endings = Counter(
        split_suffix(file.name)[1] for file in (*contents.others, *contents.tables, *contents.unread_images)
    )
    kinds = first_few([ending for ending, _ in endings.most_common() if ending])
    reason = f"{printable(root)} contains no image" + (f", only files that end in {kinds}." if kinds else ".")
    if table:
        return ProblemError(
            [fixable("DATASET_EMPTY", f"{field}.path", reason, [f"{field}.path={printable(table.path)}"])]
        )
    if endings.keys() & {".npz", ".safetensors", ".pt"}:
        reason += " Latents that another trainer cached cannot take the place of the images."
    fix = f"Give a folder with files that end in {', '.join(target_suffixes(dataset))}, or a table."
    if endings.keys() & set(VIDEO_SUFFIXES):
        fix += " Videos need a video model, such as Wan."
    return refusal("DATASET_EMPTY", reason, fix, field=f"{field}.path")


def no_captions(contents: Contents, root: str, suffix: str, table: File | None, field: str) -> ProblemError:
    """`table` is one in the folder that has captions for its images."""
    example = contents.images[0]
    stem, reason = split_suffix(example.path)[0], f"None of the {len(contents.images)} images in {root} has a caption."
    if table:
        reason += f" {table.name} lists captions, but is not named metadata."
        overrides = [f"{field}.path={printable(table.path)}"]
        return ProblemError([fixable("CAPTIONS_MISSING", f"{field}.path", printable(reason), overrides)])
    beside = {file.path for file in (*contents.tables, *contents.others)}
    sources = [
        *(f"--set {field}.captions={ending}" for ending in USUAL_CAPTION_SUFFIXES if stem + ending in beside),
        f"--set {field}.captions=filename",
        f"--set {field}.captions=embedded (from the images' own metadata)",
        f"--set {field}.caption='a photo of ...' or --set {field}.path=TABLE",
    ]
    beside_it = f"{stem.rpartition('/')[2]}{suffix} for {example.name}"
    fix = f"Put each caption beside its image ({beside_it}) or in a metadata.jsonl; or {', '.join(sources)}"
    return refusal("CAPTIONS_MISSING", printable(reason), printable(fix), field=f"{field}.path")
