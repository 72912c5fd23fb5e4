"""Writes a report or a comparison as a self-contained page, and a Markdown summary for a CI job."""

import base64
from contextlib import suppress
from pathlib import Path

from tunerd.client.handles import artifact_chunks
from tunerd.client.saving import write_with_checksum
from tunerd.errors import FailedError, NotFoundError
from tunerd.report.comparison import Comparison
from tunerd.report.comparison_page import comparison_sections
from tunerd.report.html import document, heading, sections_html, text
from tunerd.report.markdown import comparison_summary, report_summary
from tunerd.report.page import report_sections
from tunerd.report.pictures import MAX_IMAGE_BYTES, clip_player, is_clip, media_type
from tunerd.report.run_data import RunData
from tunerd_proto.v1 import Artifact

REPORT_FILES, COMPARISON_FILES = ("report.html", "summary.md"), ("comparison.html", "comparison.md")
PAGE_SUFFIXES = (".html", ".htm")
POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"


def write_report(data: RunData, folder: Path, *, force: bool = False) -> list[Path]:
    """Reports the run as it is now, ended or not. A file that is not an unedited report is replaced only by `force`."""
    body = heading(data.name, data.result) + sections_html(report_sections(data, _Embedder()))
    texts = (document(f"{data.name}: {data.result}", body, POLICY), report_summary(data))
    return _write({folder / name: each for name, each in zip(REPORT_FILES, texts, strict=True)}, force)


def write_comparison(comparison: Comparison, target: Path, *, force: bool = False) -> list[Path]:
    """`target` is the page's file if it ends in .html, and otherwise a folder for the page and the summary."""
    body = heading("Comparison", comparison.caption) + sections_html(comparison_sections(comparison, _Embedder()))
    page = document("Comparison", body, POLICY)
    if target.suffix.lower() in PAGE_SUFFIXES:
        return _write({target: page}, force)
    texts = (page, comparison_summary(comparison))
    return _write({target / name: each for name, each in zip(COMPARISON_FILES, texts, strict=True)}, force)


def _write(texts: dict[Path, str], force: bool) -> list[Path]:
    write_with_checksum({path: each.encode(errors="replace") for path, each in texts.items()}, force=force)
    return list(texts)


class _Embedder:
    """Puts images into the page itself, until it has MAX_IMAGE_BYTES of them."""

    def __init__(self) -> None:
        self._bytes_left = MAX_IMAGE_BYTES

    def __call__(self, data: RunData, artifact: Artifact, alt: str) -> str:
        if artifact.size_bytes > self._bytes_left:
            return "<small>left out, for the page's size</small>"
        self._bytes_left -= artifact.size_bytes
        with suppress(NotFoundError, FailedError):
            encoded = base64.b64encode(b"".join(artifact_chunks(data.handle, artifact))).decode()
            source = f"data:{media_type(artifact)};base64,{encoded}"
            return clip_player(source, alt) if is_clip(artifact) else f'<img alt="{text(alt)}" src="{source}">'
        return "<small>removed or damaged</small>"
