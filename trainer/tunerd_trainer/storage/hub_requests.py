"""Requests about a dataset on the Hub. The library's own readers retry for minutes, and some have no timeout."""

import errno
import time
from collections.abc import Mapping
from typing import Any

import httpx2
from huggingface_hub import constants, get_session, get_token
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tunerd_trainer.problems import ProblemError, refusal
from tunerd_trainer.storage.hub_paths import HubPath
from tunerd_trainer.storage.interface import printable
from tunerd_trainer.storage.remote import RETRY_PAUSES, SILENT_SECONDS, first_line

TOKEN_FIX = "give the daemon an HF_TOKEN that may read it. A tenant needs its own, in hub_token_file."


def ask(
    about: HubPath,
    route: str,
    *,
    headers: Mapping[str, str] | None = None,
    form: Mapping[str, str] | None = None,
    is_optional: bool = False,
) -> httpx2.Response:
    """Raises FileNotFoundError only if the Hub itself says so. A mirror may lack a route that `is_optional`."""
    if constants.is_offline_mode():
        reason = f"The dataset {about.repo} is on the Hub, and the daemon has HF_HUB_OFFLINE set."
        raise refusal("STORAGE_REFUSED", reason, "Unset it, or download the dataset and give its folder.")
    for pause in (0, *RETRY_PAUSES):
        time.sleep(pause)
        try:
            response = _send(route, headers or {}, form)
        except httpx2.HTTPError as error:
            why = first_line(error)
            continue
        if response.is_success:
            return response
        _raise_if_lasting(about, response)
        if is_optional and response.status_code == 404:
            return response
        why = f"HTTP {response.status_code}"
    raise unreachable(about, why)


def json_of(about: HubPath, response: httpx2.Response, kind: type) -> Any:
    try:
        if isinstance(answer := response.json(), kind):
            return answer
    except ValueError:
        pass
    raise unreachable(about, "the answer is not the Hub's")


def unreachable(about: HubPath, why: str) -> ProblemError:
    reason = f"The dataset {about.repo} cannot be read, since the Hub cannot be reached: {why}."
    return refusal("HUB_UNREACHABLE", reason, "Check the daemon's network and HF_ENDPOINT.")


def _send(route: str, headers: Mapping[str, str], form: Mapping[str, str] | None) -> httpx2.Response:
    """The client follows a redirect to the CDN, and leaves the token behind."""
    method, url = "POST" if form else "GET", f"{constants.ENDPOINT}/{route}"
    all_headers = {**build_hf_headers(), **headers}
    with get_session().stream(method, url, headers=all_headers, data=form, timeout=SILENT_SECONDS) as response:
        if "Range" in headers and response.status_code == 200:  # The whole file might not fit in memory.
            first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
            if first or int(response.headers.get("Content-Length", 0)) > last + 1:
                raise httpx2.RemoteProtocolError("the server does not serve ranges")
        response.read()
    return response


def _raise_if_lasting(about: HubPath, response: httpx2.Response) -> None:
    code, status, dataset = response.headers.get("X-Error-Code"), response.status_code, f"The dataset {about.repo}"
    if code == "EntryNotFound":
        raise FileNotFoundError(errno.ENOENT, "Not in the repository", about.at(about.revision))
    if code == "RevisionNotFound":
        reason = f"{dataset} has no revision {printable(about.revision or 'main')}."
        raise refusal("DATASET_NOT_FOUND", reason, "After the @, give one of its branches, tags or commits.")
    if code == "GatedRepo":
        raise refusal("STORAGE_REFUSED", f"{dataset} is gated.", f"Accept its terms on the Hub, and {TOKEN_FIX}")
    if code == "RepoNotFound" or (status == 401 and not get_token()):  # The Hub answers alike for both.
        reason = f"{dataset} does not exist on the Hub, or is private."
        raise refusal("DATASET_NOT_FOUND", reason, f"Check the spelling. If it is private, {TOKEN_FIX}")
    if status in (400, 401, 403, 410, 451):
        said = printable(response.headers.get("X-Error-Message", "")[:200].rstrip("."))
        reason = f"{dataset} cannot be read: the Hub answered HTTP {status}{said and f' ({said})'}."
        raise refusal("STORAGE_REFUSED", reason, f"Check the path, and {TOKEN_FIX}")
