"""Captions: from bytes to clean text."""

import codecs
import re
import unicodedata
from collections.abc import Iterable

import chardet

LONGEST_CAPTION, MOST_VARIANTS = 20_000, 1000
LARGEST_CAPTION_FILE = 2**20
# One code page is not told from another, since in a short caption that is a guess.
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\ufeff\ud800-\udfff]")


def decode_text(data: bytes, code_page: str) -> tuple[str, bool]:
    """The text, and whether it was read in the code page. Raises ValueError, with the line."""
    candidates = (*UNICODE, code_page)
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=candidates, no_match_encoding=code_page)
    if not (encoding := found["encoding"]):
        raise ValueError("it is not text")
    name = codecs.lookup(encoding).name
    if name == "cp1252" and _is_mostly_utf8(data):  # One stray byte would garble all the rest.
        encoding = "utf-8"
    try:
        return data.decode(encoding), not name.startswith(("ascii", "utf"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"its line {line} is not {encoding} text (save the file as UTF-8, or set `encoding`)"
        ) from None


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd")


def is_code_page(name: str) -> bool:
    try:
        return decode_text(b"a", name)[0] == "a"
    except (ValueError, LookupError):
        return False


def cleaned(captions: Iterable[str], trigger: str) -> tuple[str, ...]:
    """The distinct variants, each on one line. Raises ValueError if there is none."""
    lines = [" ".join(INVISIBLE.sub(" ", unicodedata.normalize("NFC", caption)).split()) for caption in captions]
    variants = tuple(dict.fromkeys(_triggered(line, trigger) for line in lines if line)) or (trigger,)
    if not variants[0]:
        raise ValueError("its caption is empty")
    if len(variants) > MOST_VARIANTS:
        raise ValueError(f"it has more than {MOST_VARIANTS:,} captions")
    if max(map(len, variants)) > LONGEST_CAPTION:
        raise ValueError(f"its caption is longer than {LONGEST_CAPTION:,} characters")
    return variants


def _triggered(caption: str, trigger: str) -> str:
    if not trigger or re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}"
