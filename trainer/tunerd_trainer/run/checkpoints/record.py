"""A checkpoint's JSON file, which stores the tensor files' checksums and all other state. Does not import torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.internal import Recipe
from tunerd_trainer.core.files import key_of, require_known_format
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.run.folder import RECORD, RunFolder

FORMAT_VERSION = 1


def write_record(checkpoint: Path, step: int, recipe: Recipe, files: dict[str, str], state: object) -> None:
    """`files` has the SHA-256 of each tensor file."""
    record = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "recipe": MessageToDict(recipe, preserving_proto_field_name=True),
        "files": files,
        "state": state,
    }
    (checkpoint / RECORD).write_text(json.dumps({**record, "sha256": _digest(record)}))


def verified_record(path: Path, *files: str) -> dict[str, Any]:
    """The checkpoint's JSON, once it and `files` have matched their checksums."""
    try:
        record: dict[str, Any] = json.loads((path / RECORD).read_bytes())
        require_known_format(path, record["format_version"], FORMAT_VERSION)
        damaged = [RECORD] if record.pop("sha256") != _digest(record) else []
        damaged += [name for name in files if sha256_of(path / name) != record["files"][name]]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise refusal("CHECKPOINT_DAMAGED", f"The checkpoint {path} cannot be read: {error}.") from error
    if damaged:
        raise refusal("CHECKPOINT_DAMAGED", f"{path / damaged[0]} does not match its checksum.")
    return record


def saved_recipe(folder: RunFolder) -> Recipe | None:
    """The recipe in the newest readable checkpoint, for when the run's own record is lost."""
    for checkpoint in reversed(folder.checkpoints()):
        with suppress(ProblemError, ParseError, OSError):
            return ParseDict(verified_record(folder.checkpoint(checkpoint.step))["recipe"], Recipe())
    return None


def _digest(record: dict[str, Any]) -> str:
    return key_of(json.dumps(record, sort_keys=True))
