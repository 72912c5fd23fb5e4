"""Turns a checkpoint into what the user takes away. It needs no device."""

from tunerd_proto.v1.run_pb2 import Export
from tunerd_trainer.context import RunContext
from tunerd_trainer.files import remove_partials, write_folder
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
