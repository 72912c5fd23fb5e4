"""A run's report: one HTML page that needs no other file, and a Markdown summary. It only reads."""

from pathlib import Path

from tunerd.handles import RunHandle
from tunerd.report.history import history_of
from tunerd.report.page import page_of
from tunerd.report.summary import summary_of


def write_report(run: RunHandle, folder: Path) -> list[Path]:
    """Of the run as it is now, whether or not it has ended."""
    history = history_of(run)
    texts = {folder / "report.html": page_of(history, run.read), folder / "summary.md": summary_of(history)}
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text, "utf-8")
    return list(texts)
