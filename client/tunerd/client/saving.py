"""What may be replaced on the client's disk: only what tunerd wrote, and nobody has changed since."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from tunerd.errors import RefusedError
from tunerd_proto.dataset_files import sha256_of
from tunerd_proto.v1 import Problem, RunSpec

ADAPTER_FILES = re.compile(r"pytorch_lora_weights(_comfyui)?\.safetensors|adapter_(model\.safetensors|config\.json)")
# Whole, sharded or in a variant. A loader prefers an index of shards, or a variant, to the plain file.
MODEL_FILES = re.compile(
    r"(diffusion_pytorch_)?model(\.(fp|bf)\d\d|-\d+-of-\d+)*\.safetensors(\.index(\.(fp|bf)\d\d)?\.json)?"
)
SEAL = re.compile(rb"\n<!-- Written by tunerd\. The SHA-256 of all before this line: (\w{64}) -->\n\Z")


def leftovers(targets: Collection[Path]) -> Iterator[Path]:
    """The files of an earlier export that lie beside these, and that would be loaded with them or in their place."""
    for kind in (ADAPTER_FILES, MODEL_FILES):
        for folder in {target.parent for target in targets if kind.fullmatch(target.name)}:
            yield from (path for path in sorted(folder.glob("*")) if kind.fullmatch(path.name) and path not in targets)


def result_files_in(folder: Path, method: str) -> list[Path]:
    """Those that are in the way of an export of this method, before it is known what files that has."""
    if method in ("", "lora", "dora"):
        return [path for path in sorted(folder.glob("*")) if ADAPTER_FILES.fullmatch(path.name)]
    config, weights = ("config.json", "*") if method == "controlnet" else ("model_index.json", "*/*")
    return [*folder.glob(config), *(path for path in sorted(folder.glob(weights)) if MODEL_FILES.fullmatch(path.name))]


def require_not_inputs(paths: Iterable[Path], spec: RunSpec) -> None:
    """Not even by force: the run could never be resumed, forked or exported again."""
    inputs = {"model.path": spec.model.path, "model.pipeline": spec.model.pipeline, "model.vae": spec.model.vae}
    for path in paths:
        place = path.parent.resolve() / path.name  # A link is replaced, and not what it leads to.
        for key, read in (inputs | {"lora.init": spec.lora.init}).items():
            own = Path(read).parent.resolve() / Path(read).name
            if Path(read).is_absolute() and any(place.is_relative_to(each) for each in (own, own.resolve())):
                reason = f"The run reads {read}, and its result would replace {path}."
                fix = "Save it in another folder."
                raise RefusedError(problems=[Problem(code="OUTPUT_IS_INPUT", field=key, reason=reason, fix=fix)])


def require_replaceable(paths: Iterable[Path], known_sums: Collection[str]) -> None:
    """`known_sums` are those of the files that the run has made."""
    if taken := [path for path in paths if path.exists() and not (path.is_file() and sha256_of(path) in known_sums)]:
        raise _taken(taken, "is not this run's, or has been changed")


def write_sealed(files: Mapping[Path, bytes], *, force: bool) -> None:
    """For what no daemon remembers. Each file ends with its own checksum, which readers of pages and PNGs pass over."""
    if not force:
        require_sealed(files)
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        seal = f"<!-- Written by tunerd. The SHA-256 of all before this line: {hashlib.sha256(data).hexdigest()} -->"
        path.write_bytes(data + f"\n{seal}\n".encode())


def require_sealed(paths: Iterable[Path]) -> None:
    def is_sealed(data: bytes) -> bool:
        match = SEAL.search(data)
        return bool(match and match[1].decode() == hashlib.sha256(data[: match.start()]).hexdigest())

    if taken := [path for path in paths if path.exists() and not is_sealed(path.read_bytes())]:
        raise _taken(taken, "is not tunerd's, or has been changed")


def _taken(paths: list[Path], why: str) -> RefusedError:
    more = f" Other such files: {len(paths) - 1:,}." if paths[1:] else ""
    fix = "Move it away, save to another place, or replace it with --force."
    return RefusedError(problems=[Problem(code="OUTPUT_TAKEN", reason=f"{paths[0]} {why}.{more}", fix=fix)])
