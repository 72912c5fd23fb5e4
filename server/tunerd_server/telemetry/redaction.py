"""Keeps the daemon's secrets out of its logs and errors. Libraries quote headers and URLs in their errors."""

import re
from collections.abc import Iterable, Mapping

from tunerd_proto.v1 import Problem

SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|SECRET_ACCESS_KEY|API_KEY)$")
URL_SECRET = re.compile(r"(?<=://)[^/\s@]+:[^/\s]+(?=@)|(?<=Signature=)[^&\s]+|(?<=Bearer )[^\s'\"]{8,}")
# Google's access tokens, and the key in a service account's file.
GOOGLE_SECRET = re.compile(r"\bya29\.[\w.-]{8,}|(?<=BEGIN PRIVATE KEY-----)[\w\s+/=\\]+")
MIN_SECRET_LENGTH = 8  # A shorter one would be found within ordinary words.


class Redactor:
    def __init__(self, environment: Mapping[str, str], secrets: Iterable[str] = ()) -> None:
        values = (value.strip() for name, value in environment.items() if SECRET_NAME.search(name))
        self._secrets = [value for value in (*values, *secrets) if len(value) >= MIN_SECRET_LENGTH]

    def including(self, *secrets: str) -> "Redactor":
        return Redactor({}, (*self._secrets, *secrets))

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return GOOGLE_SECRET.sub("***", URL_SECRET.sub("***", text))

    def clean(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            for field, value in problem.ListFields():
                if isinstance(value, str):
                    setattr(problem, field.name, self.text(value))
