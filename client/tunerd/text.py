"""Captions, prompts and names come from anyone. These keep them from steering a terminal or a CI log."""

import re

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Shows control characters, but for line breaks and tabs, as their escapes."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return inert(text).replace("\n", "\\n")
