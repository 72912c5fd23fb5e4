"""The checks that may be slow: lists every dataset, reads the edits' references, and tries the export path."""

from collections.abc import Iterator
from pathlib import Path

from tunerd_proto.internal import DatasetListing
from tunerd_proto.v1 import Problem, RunSpec
from tunerd_trainer.data.references import read_edit_reference
from tunerd_trainer.handshake.dataset_listing import full_listing
from tunerd_trainer.problems import ProblemError
from tunerd_trainer.spec.exports import export_taken
from tunerd_trainer.storage import hub, s3
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths
from tunerd_trainer.storage.interface import HUB_SCHEME
from tunerd_trainer.storage.paths import Storage

# Every export has one of these.
EXPORTED = ("pytorch_lora_weights.safetensors", "model_index.json", "config.json", "README.md")


def list_datasets(
    spec: RunSpec, cache: Path, allowed: AllowedPaths = ANYWHERE, *, has_exported: bool = False
) -> DatasetListing:
    found = full_listing(spec, Storage(cache, allowed))
    found.problems.extend(_unusable_edit_references(spec, Storage(cache, allowed)))
    try:
        if spec.export.path:
            allowed.require(spec.export.path)
        if spec.export.path.startswith(s3.SCHEME):
            (remote := s3.S3()).try_writing(folder := spec.export.path.rstrip("/"))
            urls = [] if spec.export.force or has_exported else [f"{folder}/{name}" for name in EXPORTED]
            found.problems.extend([export_taken(url) for url in urls if remote.marked_sha256(url) is not None][:1])
        if spec.export.path.startswith(HUB_SCHEME):
            hub.try_pushing(spec.export.path)
    except ProblemError as error:
        found.problems.extend(error.problems)
        found.problems[-1].field = "export.path"
    return found


def _unusable_edit_references(spec: RunSpec, storage: Storage) -> Iterator[Problem]:
    for index, edit in enumerate(spec.validation.edits):
        for path in edit.references:
            try:
                read_edit_reference(storage, path, index)
            except ProblemError as error:
                error.problems[0].field = f"validation.edits[{index}].references"  # The storage's own errors have none.
                yield error.problems[0]
