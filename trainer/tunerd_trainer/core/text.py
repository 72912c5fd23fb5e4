"""Decodes text files in any common encoding, and defines the caption limits."""

import re
from typing import Any

import chardet

MAX_CAPTION, MAX_VARIANTS = 20_000, 1000
MAX_CAPTION_FILE = 2**20
PLACEHOLDER = "[trigger]"  # Stands for a dataset's trigger, as in ai-toolkit.
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def decode_text(data: bytes, code_page: str) -> tuple[str, str]:
    """Returns the text and its encoding. `code_page`, if given, is used for non-Unicode data. Raises ValueError."""
    # With old Mac and DOS code pages allowed, chardet mistakes a Windows apostrophe for a letter.
    choices: dict[str, Any] = {"encoding_era": chardet.EncodingEra.MODERN_WEB}
    if code_page:
        choices = {"include_encodings": (*UNICODE, code_page), "no_match_encoding": code_page}
    if not (encoding := chardet.detect(data, max_bytes=len(data) + 1, compat_names=False, **choices)["encoding"]):
        raise ValueError("the file is not text")
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding} text (save the file as UTF-8, or set `encoding`)") from None


def is_unicode(encoding: str) -> bool:
    return encoding.startswith(("ascii", "utf"))


def is_code_page(name: str) -> bool:
    try:
        return decode_text(b"a", name)[0] == "a"
    except (ValueError, LookupError):
        return False


def mentions(text: str, phrase: str) -> bool:
    """Whether `text` has `phrase` as whole words, in any letter case."""
    return bool(re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", text, re.IGNORECASE))
