"""Where a base model comes from: a folder or the Hugging Face Hub."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
from filelock import FileLock
from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from tunerd_proto.v1.spec_pb2 import ModelSpec
from tunerd_trainer.models.layout import INDEX, Layout, read_layout
from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.allowed import ANYWHERE, AllowedPaths

HUB_TIMEOUT_SECONDS = 20
TOKEN_FIX = "set HF_TOKEN, where the daemon runs, to the token of an account that has access."


@dataclass(frozen=True)
class ModelSource:
    path: str
    sizes: dict[str, int] = field(repr=False)  # Every file in it; 0 where the Hub does not say.
    commit: str = ""
    folder: Path | None = None  # Set if all the files are on disk.

    def layout(self) -> Layout:
        return read_layout(self.path, self.sizes, self.fetch)

    def fetch(self, name: str, on_bytes: Callable[[int], None] = lambda done: None) -> Path:
        if self.folder:
            return self.folder / name
        with _hub_errors(self.path, self.commit):
            return Path(hf_hub_download(self.path, name, revision=self.commit, tqdm_class=_silent_bar(on_bytes)))


def find_model(spec: ModelSpec, allowed: AllowedPaths = ANYWHERE, *, offline: bool = False) -> ModelSource:
    """A Hub model is taken from the Hub's cache on disk if the Hub cannot, or with `offline` may not, be asked."""
    local = Path(spec.path)
    if local.is_absolute() or spec.path.startswith(".") or ".." in local.parts or local.exists():
        allowed.require(spec.path, "model.path")
        if local.is_dir():
            for name in (sizes := _sizes_in(local)):
                allowed.require(str(local / name), "model.path")
            return ModelSource(spec.path, sizes, folder=local.absolute())
        state = "is a file, not a folder" if local.exists() else "does not exist on the daemon's machine"
        fix = f"Give the folder that holds {INDEX}, or a Hub id."
        raise refusal("MODEL_NOT_FOUND", f"{spec.path} {state}.", fix, field="model.path")
    revision = spec.revision or "main"
    try:
        with _hub_errors(spec.path, revision):
            if offline:
                raise errors.OfflineModeIsEnabled("it was not asked")
            info = HfApi().model_info(spec.path, revision=revision, files_metadata=True, timeout=HUB_TIMEOUT_SECONDS)
            files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            if INDEX in files:  # Fetching by the revision's name makes the Hub's cache remember its commit.
                hf_hub_download(spec.path, INDEX, revision=revision, tqdm_class=_silent_bar(lambda done: None))
    except ProblemError as error:
        if error.transient and (cached := _from_hub_cache(spec.path, revision)):
            return cached
        raise
    return ModelSource(spec.path, files, info.sha or revision)


def remove_abandoned_downloads(snapshot: Path) -> None:
    """The Hub client neither resumes nor removes the file that a killed download leaves, which may be 10 GB."""
    repo = snapshot.parents[1]
    for partial in repo.glob("blobs/*.incomplete"):
        lock = repo.parent / ".locks" / repo.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):  # A live download holds the lock.
            partial.unlink()


def _from_hub_cache(repo: str, revision: str) -> ModelSource | None:
    """Only if the whole model is there."""
    with suppress(errors.HFValidationError, ProblemError):
        if isinstance(index := try_to_load_from_cache(repo, INDEX, revision=revision), str):
            snapshot = Path(index).parent
            source = ModelSource(repo, _sizes_in(snapshot), snapshot.name, snapshot)
            source.layout()
            return source
    return None


def _sizes_in(folder: Path) -> dict[str, int]:
    files = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


@contextmanager
def _hub_errors(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        fix = f"Accept its licence on its Hub page, and {TOKEN_FIX}"
        raise refusal("MODEL_GATED", f"{repo} is gated.", fix, field="model.path") from error
    except errors.RevisionNotFoundError as error:
        fix = "Name a branch, tag or commit that it has."
        raise refusal("MODEL_NOT_FOUND", f"{repo} has no revision {revision}.", fix, field="model.revision") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        reason = f"{repo} is neither a folder nor a model that the Hub shows."
        fix = f"Check the spelling. If the model is private, {TOKEN_FIX}"
        raise refusal("MODEL_NOT_FOUND", reason, fix, field="model.path") from error
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
            reason = f"The Hub denied access to {repo} (HTTP {cause.response.status_code})."
            raise refusal("MODEL_GATED", reason, f"Check the spelling, and {TOKEN_FIX}", field="model.path") from error
        reason = f"{repo} is not a folder, and the Hub cannot be reached: {str(cause).partition(chr(10))[0]}"
        fix = "Check the daemon's network, or download the model elsewhere and give its folder."
        raise refusal("HUB_UNREACHABLE", reason, fix, field="model.path", transient=True) from error


def _silent_bar(on_bytes: Callable[[int], None]) -> Any:
    """The Hub client reports a download's progress only to a tqdm class."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO())

        def display(self, *args: object, **kwargs: object) -> None:
            on_bytes(int(self.n))

    return Bar
