"""Protects local files: without --force, only files that tunerd wrote and nobody has edited are overwritten."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from tunerd.errors import RefusedError
from tunerd_proto.dataset_files import model_paths, sha256_of
from tunerd_proto.v1 import Problem, RunSpec

ADAPTER_FILES = re.compile(r"pytorch_lora_weights(_comfyui)?\.safetensors|adapter_(model\.safetensors|config\.json)")
# Two runs that each trained one expert may share a folder.
EXPERT_FILES = [re.compile(rf"pytorch_lora_weights_{each}_noise(_comfyui)?\.safetensors") for each in ("high", "low")]
# Plain, sharded or variant (fp16) weights. A loader prefers a shard index or a variant to the plain file.
MODEL_FILES = re.compile(
    r"(diffusion_pytorch_)?model(\.(fp|bf)\d\d|-\d+-of-\d+)*\.safetensors(\.index(\.(fp|bf)\d\d)?\.json)?"
)
CHECKSUM_LINE = re.compile(rb"\n<!-- Written by tunerd\. The SHA-256 of all before this line: (\w{64}) -->\n\Z")


def stale_files(targets: Collection[Path]) -> Iterator[Path]:
    """Files of an earlier export next to `targets`, which a loader would read with them or instead of them."""
    for kind in (ADAPTER_FILES, *EXPERT_FILES, MODEL_FILES):
        for folder in {target.parent for target in targets if kind.fullmatch(target.name)}:
            yield from (path for path in sorted(folder.glob("*")) if kind.fullmatch(path.name) and path not in targets)


def result_files_in(folder: Path, method: str) -> list[Path]:
    """The files in `folder` that an export of `method` could overwrite, for use before the export exists."""
    if method in ("", "lora", "dora", "lokr"):
        kinds = (ADAPTER_FILES, *EXPERT_FILES)
        return [path for path in sorted(folder.glob("*")) if any(kind.fullmatch(path.name) for kind in kinds)]
    config, weights = ("config.json", "*") if method == "controlnet" else ("model_index.json", "*/*")
    return [*folder.glob(config), *(path for path in sorted(folder.glob(weights)) if MODEL_FILES.fullmatch(path.name))]


def require_not_inputs(paths: Iterable[Path], spec: RunSpec) -> None:
    """Refuses to overwrite the run's inputs, even with --force: it could never be resumed, forked or exported again."""
    sections = {"init": "lora", "scorer": "validation"}
    inputs = {f"{sections.get(key, 'model')}.{key}": getattr(owner, key) for owner, key in model_paths(spec)}
    for path in paths:
        place = path.parent.resolve() / path.name  # Saving replaces a symlink, not its target.
        for key, read in inputs.items():
            own = Path(read).parent.resolve() / Path(read).name
            if Path(read).is_absolute() and any(place.is_relative_to(each) for each in (own, own.resolve())):
                reason = f"The run reads {read}, and its result would replace {path}."
                fix = "Save the result in another folder."
                raise RefusedError(problems=[Problem(code="OUTPUT_IS_INPUT", field=key, reason=reason, fix=fix)])


def require_replaceable(paths: Iterable[Path], known_sums: Collection[str]) -> None:
    """Refuses to overwrite a file unless its checksum is in `known_sums`, the checksums of the run's own files."""
    if taken := [path for path in paths if path.exists() and not (path.is_file() and sha256_of(path) in known_sums)]:
        raise _taken(taken, "was not written by this run, or has been changed")


def write_with_checksum(files: Mapping[Path, bytes], *, force: bool) -> None:
    """For files that the daemon has no checksum of. Each ends with its own, which HTML and PNG readers ignore."""
    if not force:
        require_unedited(files)
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        line = f"<!-- Written by tunerd. The SHA-256 of all before this line: {hashlib.sha256(data).hexdigest()} -->"
        path.write_bytes(data + f"\n{line}\n".encode())


def require_unedited(paths: Iterable[Path]) -> None:
    def is_unedited(data: bytes) -> bool:
        match = CHECKSUM_LINE.search(data)
        return bool(match and match[1].decode() == hashlib.sha256(data[: match.start()]).hexdigest())

    if taken := [path for path in paths if path.exists() and not is_unedited(path.read_bytes())]:
        raise _taken(taken, "was not written by tunerd, or has been changed")


def _taken(paths: list[Path], why: str) -> RefusedError:
    more = f" Other such files: {len(paths) - 1:,}." if paths[1:] else ""
    fix = "Move the file away, save to another place, or replace it with --force."
    return RefusedError(problems=[Problem(code="OUTPUT_TAKEN", reason=f"{paths[0]} {why}.{more}", fix=fix)])
