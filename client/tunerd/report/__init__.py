"""A run's report: one self-contained HTML page, and a Markdown summary."""

from functools import partial
from pathlib import Path

from tunerd.client.handles import RunHandle, read_artifact
from tunerd.client.saving import write_with_checksum
from tunerd.report.history import history_of
from tunerd.report.page import page_of
from tunerd.report.summary import summary_of

REPORT_FILES = ("report.html", "summary.md")


def write_report(run: RunHandle, folder: Path, *, force: bool = False) -> list[Path]:
    """Reports the run as it is now, ended or not. A file that is not an unedited report is replaced only by `force`."""
    history = history_of(run)
    texts = (page_of(history, partial(read_artifact, run)), summary_of(history))
    files = {folder / name: text.encode() for name, text in zip(REPORT_FILES, texts, strict=True)}
    write_with_checksum(files, force=force)
    return list(files)
