"""A source of model files: a folder, or a repository on the Hugging Face Hub."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
from filelock import FileLock
from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm

from tunerd_trainer.core.files import is_disk_full
from tunerd_trainer.models.family_facts import Shapes
from tunerd_trainer.models.layout import INDEX
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import OWN_ACCOUNT, AllowedPaths, HubAccount

HUB_TIMEOUT_SECONDS = 20
MAX_HEADER_BYTES = 2**25
LFS_POINTER, LFS_POINTER_BYTES = b"version https://git-lfs.", 1024
PICKLES = (".ckpt", ".pt", ".pth", ".bin")
PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
TOKEN_FIX = "set HF_TOKEN in the daemon's environment, or a tenant's hub_token_file, to a token that has access."


@dataclass(frozen=True)
class FileHeader:
    shapes: Shapes
    metadata: dict[str, str]
    dtypes: dict[str, str]


@dataclass(frozen=True)
class Repository:
    path: str
    key: str  # The spec key that names this repository.
    sizes: dict[str, int] = field(repr=False)  # Bytes per file; 0 where the Hub gives no size.
    file: str = ""  # Set if the spec names a single file.
    commit: str = ""
    folder: Path | None = None  # Set if all the files are on disk.
    outage: ProblemError | None = None  # Set if the Hub was unreachable, so that only cached files are listed.
    account: HubAccount = OWN_ACCOUNT

    def fetch(self, name: str, on_bytes: Callable[[int], None] = lambda done: None) -> Path:
        if self.folder:
            return self.folder / name
        try:
            with _hub_errors(self.path, self.commit, self.key):
                return _download(self.path, name, self.commit, self.account, on_bytes)
        except RuntimeError as error:  # Xet's transfers have no exception of their own.
            if is_disk_full(error):
                raise
            reason = f"{self.path}/{name} cannot be downloaded: {error}"
            fix = "Let the daemon reach the Hub's Xet storage, or set HF_HUB_DISABLE_XET=1 for it."
            raise refusal("HUB_UNREACHABLE", reason, fix, field=self.key) from error

    def bytes_to_fetch(self, name: str) -> int:
        is_on_disk = self.folder or _cached(self.path, name, self.commit, self.account)
        return 0 if is_on_disk else self.sizes[name]

    def refuse_lfs_pointer(self, name: str) -> None:
        """A clone that was made without Git LFS has a few lines of text in place of each large file."""
        if self.folder and 0 < self.sizes.get(name, 0) < LFS_POINTER_BYTES:
            with suppress(OSError):
                if (self.folder / name).read_bytes().startswith(LFS_POINTER):
                    reason = f"{self.folder / name} is a Git LFS pointer, not the real file."
                    fix = "Install Git LFS and run `git lfs pull` in that clone, or give the model's Hub id."
                    raise refusal("MODEL_INCOMPLETE", reason, fix, field=self.key)

    def header(self) -> FileHeader:
        """Reads the header of `file`, but not its tensors."""
        self.refuse_lfs_pointer(self.file)
        try:
            if self.folder:
                return _header_of(self.folder / self.file)
            with _hub_errors(self.path, self.commit, self.key):
                hub = HfApi(token=self.account.token)
                header = hub.parse_safetensors_file_metadata(self.path, self.file, revision=self.commit)
            shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
            return FileHeader(
                shapes, dict(header.metadata), {name: each.dtype for name, each in header.tensors.items()}
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError, errors.SafetensorsParsingError) as error:
            reason = f"{self.path}/{self.file} cannot be read as a .safetensors file: {str(error).rstrip('.')}."
            raise refusal("MODEL_DAMAGED", reason, "Download or copy the file again.", field=self.key) from error


def find_repository(path: str, key: str, allowed: AllowedPaths, *, revision: str = "", offline: bool) -> Repository:
    """Finds a folder, a file or a Hub repository. Uses the local Hub cache if `offline` or the Hub is unreachable."""
    local, account = Path(path), allowed.hub
    if local.is_absolute() or path.startswith(".") or ".." in local.parts or (allowed.allows(path) and local.exists()):
        return _on_disk(path, key, allowed)
    *names, file = path.split("/", 2) if path.rstrip("/").count("/") > 1 else (path, "")
    repo, revision = "/".join(names), revision or "main"
    if account.cache_dir:
        with suppress(OSError, ValueError):  # Keeps a tenant's copy from being pruned before its run is stored.
            os.utime(Path(account.cache_dir, repo_folder_name(repo_id=repo, repo_type="model")))
    markers = [file] if file else [INDEX, "config.json"]
    try:
        with _hub_errors(repo, revision, key):
            if offline:
                raise errors.OfflineModeIsEnabled("this lookup is offline")
            hub = HfApi(token=account.token)
            info = hub.model_info(repo, revision=revision, files_metadata=True, timeout=HUB_TIMEOUT_SECONDS)
            sizes = {each.rfilename: each.size or 0 for each in info.siblings or ()}
            # Fetching by the revision's name makes the Hub's cache remember its commit.
            for name in [] if file else [name for name in markers if name in sizes][:1]:
                _download(repo, name, revision, account, lambda done: None)
    except ProblemError as error:
        for name in markers if error.retryable else ():
            with suppress(ValueError):  # Not a valid repository id.
                if cached := _cached(repo, name, revision, account):
                    snapshot = cached.parents[name.count("/")]
                    sizes = _sizes_in(snapshot) | ({file: 0} if file else {})
                    return Repository(repo, key, sizes, file, snapshot.name, snapshot, error)
        raise
    if file and file not in sizes:
        raise refusal("MODEL_NOT_FOUND", f"{repo} has no file {file}.", "Check the spelling.", field=key)
    return Repository(repo, key, sizes, file, info.sha or revision, account=account)


def remove_abandoned_downloads(repository: Repository) -> None:
    """The Hub client neither resumes nor removes the file that a killed download leaves, which may be 10 GB."""
    repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository.path, repo_type="model"))
    for partial in repo.glob("blobs/*.incomplete"):
        lock = repo.parent / ".locks" / repo.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):  # A live download holds the lock.
            partial.unlink()


def _download(repo: str, name: str, revision: str, account: HubAccount, on_bytes: Callable[[int], None]) -> Path:
    bar, token = _silent_bar(on_bytes), account.token
    return Path(
        hf_hub_download(repo, name, revision=revision, token=token, cache_dir=account.cache_dir, tqdm_class=bar)
    )


def _cached(repo: str, name: str, revision: str, account: HubAccount) -> Path | None:
    found = try_to_load_from_cache(repo, name, revision=revision, cache_dir=account.cache_dir)
    return Path(found) if isinstance(found, str) else None


def _on_disk(path: str, key: str, allowed: AllowedPaths) -> Repository:
    allowed.require(path, key)
    if (local := Path(path).absolute()).is_dir():
        for name in (sizes := _sizes_in(local)):
            allowed.require(str(local / name), key)
        return Repository(path, key, sizes, folder=local)
    if local.is_file() and (local.suffix == ".safetensors" or _begins_as_safetensors(local)):
        sizes = {local.name: local.stat().st_size}
        if local.name == PEFT_WEIGHTS and (config := local.with_name(PEFT_CONFIG)).is_file():
            allowed.require(str(config), key)
            sizes[PEFT_CONFIG] = config.stat().st_size
        return Repository(str(local.parent), key, sizes, local.name, folder=local.parent)
    state = "is a pickle, which is never loaded" if local.suffix in PICKLES else "is not a safetensors file"
    reason = f"{path} {state}." if local.exists() else f"{path} does not exist on the daemon's machine."
    raise refusal("MODEL_NOT_FOUND", reason, "Give a folder, a .safetensors file or a Hub id.", field=key)


def _begins_as_safetensors(path: Path) -> bool:
    """Such a file may end in .sft, or in anything. It begins with its header's length, and then with JSON."""
    with suppress(OSError), path.open("rb") as file:
        return int.from_bytes(file.read(8), "little") <= MAX_HEADER_BYTES and file.read(1) == b"{"
    return False


def _header_of(path: Path) -> FileHeader:
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
            raise ValueError("it has no header")
        header = json.loads(file.read(length))
    metadata = dict(header.pop("__metadata__", None) or {})
    if 8 + length + max((each["data_offsets"][1] for each in header.values()), default=0) > path.stat().st_size:
        raise ValueError("it is truncated")
    shapes = {name: [int(side) for side in each["shape"]] for name, each in header.items()}
    return FileHeader(shapes, metadata, {name: str(each["dtype"]) for name, each in header.items()})


def _sizes_in(folder: Path) -> dict[str, int]:
    files = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


@contextmanager
def _hub_errors(repo: str, revision: str, key: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        fix = f"Accept its licence on its Hub page, and {TOKEN_FIX}"
        raise refusal("MODEL_GATED", f"{repo} is gated.", fix, field=key) from error
    except errors.RevisionNotFoundError as error:
        fix, field = "Name a branch, tag or commit that exists.", "model.revision" if key == "model.path" else key
        raise refusal("MODEL_NOT_FOUND", f"{repo} has no revision {revision}.", fix, field=field) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        reason = f"{repo} is neither a folder nor an accessible model on the Hub."
        fix = f"Check the spelling. If the model is private, {TOKEN_FIX}"
        raise refusal("MODEL_NOT_FOUND", reason, fix, field=key) from error
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
            reason = f"The Hub denied access to {repo} (HTTP {cause.response.status_code})."
            raise refusal("MODEL_GATED", reason, f"Check the spelling, and {TOKEN_FIX}", field=key) from error
        reason = f"{repo} is not a folder, and the Hub cannot be reached: {str(cause).partition(chr(10))[0]}"
        fix = "Check the daemon's network, or download the model elsewhere and give its folder."
        raise refusal("HUB_UNREACHABLE", reason, fix, field=key) from error


def _silent_bar(on_bytes: Callable[[int], None]) -> Any:
    """The Hub client reports a download's progress only to a tqdm class."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO())

        def display(self, *args: object, **kwargs: object) -> None:
            on_bytes(int(self.n))

    return Bar
