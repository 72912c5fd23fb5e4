"""Tells images and tables from other files."""

import re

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


def split_suffix(name: str) -> tuple[str, str]:
    """The suffix is in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if stem and "/" not in suffix else (name, "")


def caption_in_name(name: str) -> str:
    stem, suffix = split_suffix(name)
    return (stem if suffix in IMAGE_SUFFIXES else name).replace("_", " ")
