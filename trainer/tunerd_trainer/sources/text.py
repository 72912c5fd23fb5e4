"""Captions: from bytes to clean text."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import chardet

from tunerd_proto.v1.run_pb2 import Problem
from tunerd_proto.v1.spec_pb2 import DatasetSpec
from tunerd_trainer.problems import mendable
from tunerd_trainer.storage.interface import printable

LONGEST_CAPTION, MOST_VARIANTS = 20_000, 1000
LARGEST_CAPTION_FILE = 2**20
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\ufeff\ud800-\udfff]")
PLACEHOLDER = "[trigger]"  # As ai-toolkit's captions have it.


def decode_text(data: bytes, code_page: str) -> tuple[str, str]:
    """The text, and its encoding. `code_page`, if given, is that of all that is not Unicode. Raises ValueError."""
    # Among the code pages of old Macs and of DOS, chardet takes a Windows apostrophe for a letter.
    choices: dict[str, Any] = {"encoding_era": chardet.EncodingEra.MODERN_WEB}
    if code_page:
        choices = {"include_encodings": (*UNICODE, code_page), "no_match_encoding": code_page}
    if not (encoding := chardet.detect(data, max_bytes=len(data) + 1, compat_names=False, **choices)["encoding"]):
        raise ValueError("it is not text")
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"its line {line} is not {encoding} text (save the file as UTF-8, or set `encoding`)"
        ) from None


def is_unicode(encoding: str) -> bool:
    return encoding.startswith(("ascii", "utf"))


def is_code_page(name: str) -> bool:
    try:
        return decode_text(b"a", name)[0] == "a"
    except (ValueError, LookupError):
        return False


def placeholder_problems(captions: Iterable[str], dataset: DatasetSpec, field: str) -> Iterator[Problem]:
    if not dataset.trigger and any(PLACEHOLDER in caption for caption in captions):
        reason = f"Captions in {printable(dataset.path)} hold {PLACEHOLDER}, and no word is given to take its place."
        yield mendable("TRIGGER_MISSING", f"{field}.trigger", reason, [f"{field}.trigger=ohwx"])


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
    if trigger and PLACEHOLDER in caption:
        return caption.replace(PLACEHOLDER, trigger)
    if not trigger or re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}"
