"""Turns a checkpoint into what the user takes away. It needs no device."""

from tunerd_proto.v1.run_pb2 import Export
from tunerd_trainer.context import RunContext
from tunerd_trainer.files import remove_partials, write_folder
from tunerd_trainer.reporting import Reporter
from tunerd_trainer.run_folder import RunFolder
from tunerd_trainer.storage.s3 import S3
from tunerd_trainer.training.checkpoints import WEIGHTS, verified_record
from tunerd_trainer.training.methods import METHODS


def export(context: RunContext, step: int) -> Export:
    folder = context.folder
    checkpoint, target = folder.checkpoint(step), folder.export(step)
    context.reporter.progress("export", 0, 1)
    verified_record(checkpoint, WEIGHTS)
    remove_partials(target.parent)
    with write_folder(target) as partial:
        METHODS[context.spec.method].export(context, checkpoint / WEIGHTS, partial)
    artifacts = [folder.artifact(path) for path in sorted(target.rglob("*")) if path.is_file()]
    context.reporter.progress("export", 1, 1)
    return Export(step=step, folder=target.relative_to(folder.root).as_posix(), artifacts=artifacts)


def publish(export: Export, folder: RunFolder, reporter: Reporter) -> None:
    """Writes the files to `export.destination`. A pipeline's index goes last, so that a reader finds it whole."""
    remote = S3()
    names = [artifact.name.removeprefix(f"{export.folder}/") for artifact in export.artifacts]
    for name in reporter.track("write export", sorted(names, key=lambda name: "/" not in name)):
        remote.write(folder.root / export.folder / name, f"{export.destination.rstrip('/')}/{name}")
