"""A run's report: one HTML page that needs no other file, and a Markdown summary. It only reads."""

from functools import partial
from pathlib import Path

from tunerd.client.handles import RunHandle, read_artifact
from tunerd.client.saving import write_sealed
from tunerd.report.history import history_of
from tunerd.report.page import page_of
from tunerd.report.summary import summary_of

REPORT_FILES = ("report.html", "summary.md")


def write_report(run: RunHandle, folder: Path, *, force: bool = False) -> list[Path]:
    """Of the run as it is now, whether or not it has ended. Only with `force` does it replace what is not a report."""
    history = history_of(run)
    texts = (page_of(history, partial(read_artifact, run)), summary_of(history))
    files = {folder / name: text.encode() for name, text in zip(REPORT_FILES, texts, strict=True)}
    write_sealed(files, force=force)
    return list(files)
