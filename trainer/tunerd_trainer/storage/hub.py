"""Pushes to the Hugging Face Hub. The token comes from this process's environment, as for the Hub's own tools."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.interface import HUB_SCHEME

PUSH_SECONDS, CHECK_SECONDS = 300, 20
DENIED = (401, 403)


def push(destination: str, files: Mapping[str, Path | bytes], message: str, *, private: bool) -> None:
    with _hub(destination, PUSH_SECONDS) as (hub, repo):
        hub.create_repo(repo, private=private, exist_ok=True)
        hub.create_commit(repo, [CommitOperationAdd(*each) for each in files.items()], commit_message=message)


def files_in(destination: str) -> list[str]:
    with _hub(destination, CHECK_SECONDS) as (hub, repo):
        try:
            return [each.rfilename for each in hub.model_info(repo).siblings or ()]
        except RepositoryNotFoundError:
            return []


def try_pushing(destination: str) -> None:
    """Raises if the token may not write to the repository, or may not create a missing one. Creates nothing."""
    with _hub(destination, CHECK_SECONDS) as (hub, repo):
        try:
            hub.auth_check(repo, write=True)
        except RepositoryNotFoundError as error:
            if error.response.status_code in DENIED:
                raise
            if get_token() and not _may_create(hub.whoami(), owner := repo.partition("/")[0]):
                raise _denied(repo, f"the token may not create a repository for {owner}") from error


def _may_create(account: Mapping[str, Any], owner: str) -> bool:
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", ())
        owners = [each["entity"].get("name", "") for each in scopes if "repo.write" in each["permissions"]]
    else:
        owners = [account["name"], *(org["name"] for org in account.get("orgs", ()) if org.get("roleInOrg") != "read")]
    return token.get("role") != "read" and owner.casefold() in map(str.casefold, owners)


@contextmanager
def _hub(destination: str, seconds: float) -> Iterator[tuple[HfApi, str]]:
    repo = destination.removeprefix(HUB_SCHEME).rstrip("/")
    try:
        get_session().timeout = seconds  # The client has no timeout by default.
        yield HfApi(), repo
    except ProblemError:
        raise
    except Exception as error:  # The client's transports share no exception class.
        why = (str(error) or repr(error)).strip().splitlines()[0].rstrip(".")
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 500
        if status in DENIED:
            raise _denied(repo, f"HTTP {status}" if get_token() else "the daemon has no token") from error
        if status in (408, 429) or status >= 500:
            reason = f"{repo} cannot be written, since the Hub cannot be reached: {why}."
            raise refusal("HUB_UNREACHABLE", reason, "Check the daemon's network.") from error
        raise refusal("PUSH_FAILED", f"{repo} cannot be written: {why}.", "Fix that, and try again.") from error


def _denied(repo: str, why: str) -> ProblemError:
    fix = "Give the daemon an HF_TOKEN that may write there. A tenant needs its own, in hub_token_file."
    return refusal("PUSH_FAILED", f"{repo} cannot be written: {why}.", fix)
