"""Which files a dataset has, and what their names mean. The daemon's scan and the client's upload both use these."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tunerd_proto.v1 import DatasetSpec, LoraSpec, ModelSpec, RunSpec, ValidationSpec

# The roles that an image can have beside a sample's target image, and the dataset key that names each role's folders.
CONTROL, REFERENCE, MASK = "control", "reference", "mask"
ALPHA = "alpha"  # The target's own alpha channel, as its mask.
ROLE_KEYS = {CONTROL: "conditioning", REFERENCE: "references", MASK: "masks"}
DATASET_PATHS = ("path", "image_folder", *ROLE_KEYS.values())
URL = re.compile(r"[A-Za-z][\w+.-]+://[^/]*")
# OWNER/REPO or OWNER/REPO/FILE. Only its ending tells a file on the Hub from a relative path.
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)(?<!\.sft)(/.+\.(safetensors|sft))?")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".jfif", ".bmp", ".gif", ".tif", ".tiff")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv")
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
UNREAD_VIDEO_SUFFIXES = (".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts", ".mxf", ".ogv", ".3gp")
CAPTION_SUFFIXES = (".txt", ".caption")
USUAL_CAPTION_SUFFIXES = (*CAPTION_SUFFIXES, ".tags", ".cap", ".json")  # The others need the `captions` key.
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow")
# Image formats that cannot be read. They are reported as skipped, and not ignored like other files.
UNREAD_SUFFIXES = (".jxl", ".jp2", ".psd", ".exr", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf")
# Files with these endings are not opened to see whether they are images.
OTHER_SUFFIXES = (*CAPTION_SUFFIXES, *TABLE_SUFFIXES, ".npz", ".npy", ".safetensors", ".toml", ".xml", ".xmp", ".md")
# Magic bytes of image files. TIFF's are left out, because camera raw files share them.
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avi[fs]|hei[cx]|mif1)", re.DOTALL)
SIGNATURE_BYTES = 12

JUNK = {"__macosx", "@eadir", "lost+found", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}
# As Hugging Face lays out a dataset: a folder for each split, or Parquet files named after it.
SPLIT = re.compile(r"(?:data/)?(train|test|validation|valid|val|eval)(?:ing|uation)?(?:/|[-.\w]*\.parquet$)")
SHARD = re.compile(r"-\d+-of-\d+(-\w+)?\.(parquet|arrow)$")
# A split of any name, as `push_to_hub` and `save_to_disk` write it, in a configuration's folder or not.
SHARDED_SPLIT = re.compile(r"(\w+)(?:/data)?-\d+-of-\d+(?:-\w+)?\.(?:parquet|arrow)$")
TAR_SPLIT = re.compile(r"(?:^|[-_./])(train|test|validation|valid|val|eval)[-_.]\d[-\w]*\.tar$")
# Hugging Face's name for a table beside the images, and those in kohya's guide.
METADATA = re.compile(r"metadata\.\w+|meta_(cap|lat|clean|dd|tags?)(_\w+)?\.json", re.IGNORECASE)
# The images that kohya's trainer, ai-toolkit, OneTrainer and SimpleTuner generate while they train.
OLD_SAMPLE = re.compile(
    r"(^|/)(sample/([^/]*_)?e?\d{6}_\d\d[_.]|samples/\d+__\d{9}_|samples/.*-training-sample-|validation_images/step_\d)"
)
# Those, OneTrainer's masks and conditioning images, and ai-toolkit's control images. They lie among the images.
AUXILIARY = re.compile(rf"-(mask|cond)label\.\w+$|(^|/)_controls/|{OLD_SAMPLE.pattern}", re.IGNORECASE)
ARCHIVE = re.compile(r"\.(zip|tar|tar\.\w{2,3}|tgz|7z|rar)$", re.IGNORECASE)
READ_ARCHIVE = re.compile(r"\.(zip|tar)(?=/|$)", re.IGNORECASE)  # These are read in place, as a folder.
TAR_SHARD = re.compile(r"(^|[-_./])(?!(19|20)\d\d\.|20\d{6}\.)\d{4,}\.tar(\.gz)?$")  # Numbered, and not by a date.


def split_suffix(name: str) -> tuple[str, str]:
    """Returns the stem and the lower-case suffix."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if stem and "/" not in suffix else (name, "")


def is_junk(name: str) -> bool:
    return (name.startswith((".", "~$")) and not name.startswith("...")) or name.lower() in JUNK


def is_metadata_table(name: str) -> bool:
    return bool(METADATA.fullmatch(name)) and split_suffix(name)[1] in TABLE_SUFFIXES


def is_table_shard(name: str) -> bool:
    """Leaves out the `cache-*.arrow` files that `Dataset.map` writes beside a saved dataset."""
    return split_suffix(name)[1] == ".parquet" or bool(SHARD.search(name))


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_tar(name: str) -> bool:
    return name.lower().endswith(".tar")


def tar_shards(archives: Sequence[str], images: int, *, has_captions: bool) -> list[str]:
    """Those of a folder's archives that are its WebDataset shards. A few preview images may lie beside them."""
    tars = [name for name in archives if is_tar(name)]
    if len(tars) > 1 and not images:
        return tars
    numbered = [name for name in tars if TAR_SHARD.search(name)]
    return numbered if not has_captions and images <= len(numbered) else []


def is_unread_archive(name: str) -> bool:
    return bool(ARCHIVE.search(name)) and not name.lower().endswith((".zip", ".tar"))


def reads_captions(dataset: DatasetSpec) -> bool:
    """Whether the captions come from caption files or from a table's column."""
    return not dataset.caption and dataset.captions not in ("filename", "embedded", "none")


def target_suffixes(dataset: DatasetSpec) -> tuple[str, ...]:
    """The suffixes of the files that are trained on. Only a video model's datasets have `frames`."""
    return MEDIA_SUFFIXES if dataset.frames else IMAGE_SUFFIXES


def unread_suffixes(dataset: DatasetSpec) -> tuple[str, ...]:
    return (*UNREAD_SUFFIXES, *UNREAD_VIDEO_SUFFIXES) if dataset.frames else UNREAD_SUFFIXES


def reads_subfolders(dataset: DatasetSpec) -> bool:
    return dataset.subfolders or not dataset.HasField("subfolders")


def caption_suffixes(captions: str) -> tuple[str, ...]:
    """The suffixes of caption files, given a dataset's `captions` key."""
    return (captions.lower(),) if captions.startswith(".") else CAPTION_SUFFIXES


def outside_train_split(names: Sequence[str]) -> set[str]:
    """The `names`, relative to the dataset's folder, that are in another split. Empty if there is no train split."""
    matches = ((name, SPLIT.match(name) or SHARDED_SPLIT.search(name) or TAR_SPLIT.search(name)) for name in names)
    splits = {name: match[1] for name, match in matches if match}
    return {name for name, split in splits.items() if split != "train"} if "train" in splits.values() else set()


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def model_paths(spec: RunSpec) -> list[tuple[ModelSpec | LoraSpec | ValidationSpec, str]]:
    """The keys that name a model's files or a Hub repository, each with the message that has it."""
    of_model = ((spec.model, key) for key in ("path", "pipeline", "vae", "assistant_lora"))
    return [*of_model, (spec.lora, "init"), (spec.validation, "scorer")]


def paths_of(dataset: DatasetSpec) -> dict[str, str]:
    """Each path that the dataset gives, by its key, such as `path` or `references[0]`."""
    single = {key: getattr(dataset, key) for key in DATASET_PATHS if key != "references"}
    several = {f"references[{index}]": path for index, path in enumerate(dataset.references)}
    return {key: path for key, path in single.items() if path} | several


def change_paths(dataset: DatasetSpec, change: Callable[[str], str]) -> None:
    for key, path in paths_of(dataset).items():
        if key in DATASET_PATHS:
            setattr(dataset, key, change(path))
    dataset.references[:] = map(change, list(dataset.references))


def role_folders(dataset: DatasetSpec) -> list[tuple[str, str]]:
    """The role and the path of each folder of images that are paired with the dataset's target images."""
    references = ((REFERENCE, folder) for folder in dataset.references)
    return [each for each in ((CONTROL, dataset.conditioning), *references, (MASK, dataset.masks)) if each[1]]


def role_columns(dataset: DatasetSpec) -> list[tuple[str, str]]:
    """The role and the name of each of the table's columns of paired images."""
    references = ((REFERENCE, column) for column in dataset.reference_columns)
    columns = ((CONTROL, dataset.conditioning_column), *references, (MASK, dataset.mask_column))
    return [(role, column) for role, column in columns if column or role == REFERENCE]


def uses_sidecar_masks(dataset: DatasetSpec) -> bool:
    """A source of masks that the dataset names wins over the files beside its images."""
    is_allowed = dataset.sidecar_masks or not dataset.HasField("sidecar_masks")
    return is_allowed and not (dataset.masks or dataset.mask_column or dataset.alpha_mask)


def sidecar_mask_of(image: str) -> str:
    return f"{split_suffix(image)[0]}-masklabel.png"


def reference_count(dataset: DatasetSpec) -> int:
    """The most reference images that one of the dataset's samples can have."""
    return len(dataset.references) + len(dataset.reference_columns)


def walk_files(
    folder: str, check_link: Callable[[str], None] = lambda path: None, ancestors: frozenset[str] = frozenset()
) -> Iterator[str]:
    """The files in and below a local folder, without junk. Links are followed, and broken ones are yielded."""
    if (real := os.path.realpath(folder)) in ancestors:  # A symlink loop.
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_junk(entry.name):
            continue
        if entry.is_symlink():
            check_link(entry.path)
        is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
        yield from walk_files(entry.path, check_link, ancestors | {real}) if is_folder else [entry.path]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
