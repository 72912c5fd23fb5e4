"""A report's or a comparison's tables as Markdown."""

import re

from tunerd.report.comparison import Comparison
from tunerd.report.run_data import RunData
from tunerd.report.tables import Table, tables_of
from tunerd_proto.text import one_line

MAX_CELL, MAX_ROWS = 500, 100  # GitHub limits the size of a comment.


def report_summary(data: RunData) -> str:
    lines = [f"## {_text(data.name)}: {data.result}"]
    for title, table in tables_of(data).items():
        lines += ["", *([] if title == "Overview" else [f"### {title}", ""]), *_table(table)]
    return "\n".join(lines) + "\n"


def comparison_summary(comparison: Comparison) -> str:
    lines = [f"## Comparison {comparison.caption}", "", *_table(comparison.ranking())]
    if settings := comparison.settings_table():
        lines += ["", "### Settings that differ", "", *_table(settings)]
    for note in comparison.notes():
        lines += ["", _text(note)]
    return "\n".join(lines) + "\n"


def _table(table: Table) -> list[str]:
    header, *rows = table
    more = ["", f"The page has {len(rows) - MAX_ROWS:,} more rows."] if rows[MAX_ROWS:] else []
    return [_row(header), "|" + "---|" * len(header), *map(_row, rows[:MAX_ROWS]), *more]


def _row(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Anything that could be markup, a link or a mention goes in a code span, where it is shown literally."""
    text = one_line(text[:MAX_CELL])
    if re.fullmatch(r"([^\W_]|[ ,;%()=/'-]|\.(?![^\W\d])|(?<=[^\W_])_(?=[^\W_]))*", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return " ".join((fence, re.sub(r"(\\*)\|", r"\1\1\\|", text), fence))
