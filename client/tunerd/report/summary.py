"""The report's tables as Markdown."""

import re

from tunerd.report.history import History, tables_of
from tunerd_proto.text import one_line

MAX_CELL = 500


def summary_of(history: History) -> str:
    lines = [f"## {_text(history.run.id)}: {history.result}"]
    for title, (header, *rows) in tables_of(history).items():
        lines += ["", f"### {title}", ""] if any(header) else [""]
        lines += [_row(header), "|" + "---|" * len(header), *map(_row, rows)]
    return "\n".join(lines) + "\n"


def _row(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Anything that could be markup, a link or a mention goes in a code span, where it is shown literally."""
    text = one_line(text[:MAX_CELL])
    if re.fullmatch(r"([^\W_]|[ ,;%()=/'-]|\.(?![^\W\d])|(?<=[^\W_])_(?=[^\W_]))*", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return " ".join((fence, re.sub(r"(\\*)\|", r"\1\1\\|", text), fence))
