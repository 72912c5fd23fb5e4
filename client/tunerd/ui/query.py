"""The fields of an address or a form, and addresses with such fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

from tunerd.errors import RefusedError


@dataclass(frozen=True)
class Query:
    fields: Mapping[str, Sequence[str]]

    def all(self, name: str) -> list[str]:
        return list(dict.fromkeys(self.fields.get(name, ())))

    def text(self, name: str) -> str:
        return next(iter(self.all(name)), "")

    def step(self) -> int | None:
        if (text := self.text("step")) and not (text.isdecimal() and len(text) <= 9):
            raise RefusedError(f"{text[:80]!r} is not a step's number.")
        return int(text) if text else None


def address(page: str, **fields: object) -> str:
    """Relative, so that it keeps the secret part of the page's own address."""
    return f"{page}?{urlencode(fields, doseq=True)}"
