"""Puts a base model's files on disk and records exactly which they are."""

from collections.abc import Sequence
from pathlib import Path

from tunerd_proto.internal.job_pb2 import PinnedModel
from tunerd_proto.v1.spec_pb2 import ModelSpec
from tunerd_trainer.files import key_of, sha256_of, write_file
from tunerd_trainer.models.layout import INDEX, Layout, read_layout, require_own_shards
from tunerd_trainer.models.sources import ModelSource, find_model, remove_abandoned_downloads
from tunerd_trainer.problems import refusal
from tunerd_trainer.reporting import Reporter
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths


def pin_model(
    spec: ModelSpec,
    cache: Path,
    reporter: Reporter,
    earlier: PinnedModel | None = None,
    allowed: AllowedPaths = ANYWHERE,
) -> PinnedModel:
    """Downloads what is missing. A model pinned `earlier` must still have the same bytes."""
    if earlier and all(Path(earlier.folder, name).is_file() for name in earlier.files):
        folder, layout = Path(earlier.folder), layout_of(earlier)
    else:
        source = find_model(spec, allowed)
        layout = source.layout()
        folder = source.folder or _download(source, layout, reporter)
    require_own_shards(spec.path, folder, layout)
    files = _digests(folder, layout.files, cache, reporter)
    changed = sorted(name for name, digest in earlier.files.items() if files.get(name) != digest) if earlier else []
    if changed:
        raise refusal(
            "MODEL_CHANGED",
            f"These files of {spec.path} changed since the run began: {', '.join(changed)}.",
            "Put the original files back and resume, or start a new run.",
            field="model.path",
        )
    return PinnedModel(folder=str(folder), family=layout.family.name, files=files)


def layout_of(model: PinnedModel) -> Layout:
    return read_layout(model.folder, model.files, Path(model.folder).joinpath)


def _download(source: ModelSource, layout: Layout, reporter: Reporter) -> Path:
    total, done, shown = sum(source.sizes[name] for name in layout.files), 0, 0
    snapshot = source.fetch(INDEX).parent
    remove_abandoned_downloads(snapshot)

    def on_bytes(of_this_file: int) -> None:
        nonlocal shown
        shown = min(max(shown, done + of_this_file), total)  # Some transfers have two counters, one behind the other.
        if total:
            reporter.progress("download", shown, total)

    for name in layout.files:
        source.fetch(name, on_bytes)
        done += source.sizes[name]
    on_bytes(0)
    return snapshot


def _digests(folder: Path, names: Sequence[str], cache: Path, reporter: Reporter) -> dict[str, str]:
    """Hashing 30 GB takes a minute, so a file's hash is remembered for as long as the file is untouched."""

    def memo(path: Path) -> Path:
        stat = path.stat()
        return cache / "digests" / key_of(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    memos = {name: memo(folder / name) for name in names}
    for name in reporter.track("hash model files", [name for name in names if not memos[name].exists()]):
        write_file(memos[name], sha256_of(folder / name).encode())
    return {name: memos[name].read_text() for name in names}
