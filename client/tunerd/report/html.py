"""The pieces of HTML that every page uses. All of a user's text passes through `text`."""

from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files

from tunerd.report.tables import Table
from tunerd_proto.text import inert


def text(raw: str) -> str:
    return escape(inert(raw))


def document(title: str, body: str, policy: str, head: str = "") -> str:
    style = files("tunerd.report").joinpath("style.css").read_text()
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{text(title)}</title><style>{style}</style>{head}</head>
<body>{body}</body></html>
"""


def heading(title: str, remark: str) -> str:
    return f"<h1>{text(title)} <span>{text(remark)}</span></h1>\n"


def sections_html(sections: Mapping[str, str]) -> str:
    return "\n".join(f"<h2>{title}</h2>\n{content}" for title, content in sections.items() if content)


def table(rows: Table) -> str:
    header, *body = ([text(cell) for cell in row] for row in rows)
    return html_table(header, body)


def html_table(header: list[str], rows: Iterable[Iterable[str]], kind: str = "") -> str:
    """The cells are HTML. A table that is wider than the screen scrolls by itself."""
    head = f"<tr>{''.join(f'<th>{cell}</th>' for cell in header)}</tr>" if any(header) else ""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="wide"><table class="{kind}">{head}{body}</table></div>'


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{text(each)}</p>" for each in texts)
