"""Tells images and tables from other files."""

import re
from importlib.util import find_spec

from tunerd_trainer.problems import refusal

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".jfif", ".bmp", ".gif", ".tif", ".tiff")
CAPTION_SUFFIXES = (".txt", ".caption")
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
# Images that cannot be read, and must not pass for other files.
UNREAD_SUFFIXES = (".jxl", ".jp2", ".psd", ".exr", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf")
# Files with these endings are not opened to see whether they are images.
OTHER_SUFFIXES = (*CAPTION_SUFFIXES, *TABLE_SUFFIXES, ".npz", ".npy", ".safetensors", ".toml", ".xml", ".xmp", ".md")
# Not TIFF's, which cameras' raw files share.
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avi[fs]|hei[cx]|mif1)", re.DOTALL)
SIGNATURE_BYTES = 12
HEIC_SUFFIXES, HEIC_SIGNATURE = (".heic", ".heif"), re.compile(rb"....ftyp(mif1.{4,20})?hei[cx]", re.DOTALL)


def reads_heic() -> bool:
    return find_spec("pillow_heif") is not None


def require_decoder(name: str, data: bytes | None = None) -> None:
    """Goes by the content, or without it by the name. To skip such images would drop most of a phone's photos."""
    is_heic = name.lower().endswith(HEIC_SUFFIXES) if data is None else HEIC_SIGNATURE.match(data)
    if is_heic and not reads_heic():
        fix = "Install tunerd[server,heic] and restart the daemon, or convert the images to JPEG."
        raise refusal("EXTRA_MISSING", f"{name} is a HEIC image, and pillow-heif is not installed.", fix)


def split_suffix(name: str) -> tuple[str, str]:
    """The suffix is in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if stem and "/" not in suffix else (name, "")


def caption_in_name(name: str) -> str:
    stem, suffix = split_suffix(name)
    return (stem if suffix in IMAGE_SUFFIXES else name).replace("_", " ")
