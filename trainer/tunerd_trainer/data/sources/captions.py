"""Finds the captions in a file's text, cleans them, and adds the trigger word."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator

from tunerd_proto.dataset_files import MEDIA_SUFFIXES, split_suffix
from tunerd_proto.v1 import DatasetSpec, Problem
from tunerd_trainer.core.text import MAX_CAPTION, MAX_VARIANTS, PLACEHOLDER, mentions
from tunerd_trainer.data.sources.cells import cell_of, variants_in
from tunerd_trainer.problems import fixable
from tunerd_trainer.storage.interface import printable

JSON_CAPTION_KEYS = ("caption", "text", "prompt")
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # Left by a captioner whose terminal output was saved.
INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\ufeff\ud800-\udfff]")


def placeholder_problems(captions: Iterable[str], dataset: DatasetSpec, field: str) -> Iterator[Problem]:
    if not dataset.trigger and any(PLACEHOLDER in caption for caption in captions):
        reason = f"Captions in {printable(dataset.path)} contain {PLACEHOLDER}, but the dataset sets no `trigger`."
        yield fixable("TRIGGER_MISSING", f"{field}.trigger", reason, [f"{field}.trigger=ohwx"])


def captions_in(text: str, dataset: DatasetSpec) -> tuple[str, ...]:
    """The variants in a caption file. JSON with no caption key is itself the caption, as a structured prompt is."""
    if dataset.captions.lower() == ".json":
        try:
            return captions_in_json(text, dataset.caption_column)
        except KeyError:
            if dataset.caption_column and text.lstrip().startswith("{"):
                return ()
    return tuple(text.splitlines()) if dataset.caption_per_line else (text,)


def captions_in_json(text: str, column: str) -> tuple[str, ...]:
    """The value of `column`, or else of a usual key. Otherwise raises KeyError with the keys that there are."""
    try:
        record = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise ValueError("the caption file is not JSON") from None
    record = record if isinstance(record, dict) else {}
    key = column or next((key for key in JSON_CAPTION_KEYS if key in record), "")
    if key in record or cell_of(record, key) is not None:
        return variants_in(cell_of(record, key))
    raise KeyError(*record)


def cleaned(captions: Iterable[str], trigger: str, default: str = "") -> tuple[str, ...]:
    """The distinct variants, each on one line, or else the `default`. Raises ValueError if there is none."""
    lines = list(filter(None, map(_on_one_line, captions))) or [_on_one_line(default)]
    variants = tuple(dict.fromkeys(_triggered(line, trigger) if line else trigger for line in lines))
    if not variants[0]:
        raise ValueError("the caption is empty")
    if len(variants) > MAX_VARIANTS:
        raise ValueError(f"the image has more than {MAX_VARIANTS:,} captions")
    if max(map(len, variants)) > MAX_CAPTION:
        raise ValueError(f"the caption is longer than {MAX_CAPTION:,} characters")
    return variants


def _on_one_line(caption: str) -> str:
    plain = COLOUR_CODE.sub("", unicodedata.normalize("NFC", caption))
    return " ".join(INVISIBLE.sub(" ", plain).split())


def _triggered(caption: str, trigger: str) -> str:
    if trigger and PLACEHOLDER in caption:
        return caption.replace(PLACEHOLDER, trigger)
    if not trigger or mentions(caption, trigger):
        return caption
    return f"{trigger}, {caption}"


def caption_in_name(name: str) -> str:
    stem, suffix = split_suffix(name)
    return (stem if suffix in MEDIA_SUFFIXES else name).replace("_", " ")
