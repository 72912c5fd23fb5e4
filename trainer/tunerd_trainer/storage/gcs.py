"""Google Cloud Storage, read-only. The credentials come from this process's environment, as for Google's tools."""

import asyncio
import inspect
import os
from functools import partial
from typing import Any

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.bucket_store import BucketStore
from tunerd_trainer.storage.remote import RETRY_PAUSES, SILENT_SECONDS, Fetch, first_line

SCHEME = "gs://"
# Set in a tenant's job, to its service account's key, or empty for anonymous. No other credentials are then sought.
ONLY_KEY_VARIABLE = "TUNERD_GCS_ONLY_KEY"
SCOPES = ("https://www.googleapis.com/auth/devstorage.read_only",)
SETTINGS = "the daemon's network and GOOGLE_APPLICATION_CREDENTIALS, or a tenant's gcs_credentials_file"
PASSING_STATUSES = (408, 429, 499)


class GCS(BucketStore):
    scheme, settings = SCHEME, SETTINGS
    tag_keys = ("md5Hash", "crc32c", "generation")  # A composed object has no MD5.

    def __init__(self) -> None:
        try:
            from aiohttp import ClientTimeout

            file_system = _file_system_class()
        except ImportError as error:
            reason = "A gs:// path needs the [gcs] extra."
            raise refusal("EXTRA_MISSING", reason, "Install tunerd[server,gcs] for the daemon.") from error
        self._remote = file_system(
            token=_credentials() or "anon",  # Given no token, gcsfs would try its own cache and the metadata server.
            access="read_only",
            requests_timeout=ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS),
            session_kwargs={"trust_env": True},  # For HTTPS_PROXY.
            skip_instance_cache=True,
            use_listings_cache=False,
        )

    def read(self, path: str) -> bytes:
        with self._errors(path):
            return bytes(self._remote.cat_file(path, concurrency=1))

    def _opened(self, path: str) -> tuple[int, Fetch]:
        if (info := self._info(path))["type"] != "file":
            raise FileNotFoundError(path)
        fetch = partial(self._remote.cat_file, path, generation=info.get("generation"), concurrency=1)
        if info.get("contentEncoding") == "gzip":  # It is served unpacked, and so only whole and in another size.
            whole = fetch()
            return len(whole), lambda start, end: whole[start:end]
        return info["size"], lambda start, end: fetch(start=start, end=end)

    def _is_refusal(self, error: Exception) -> bool:
        return _is_refusal(error)

    def _why(self, error: Exception) -> str:
        if _is_told_as_text(error):
            heading, *reasons = str(error).splitlines()
            return ": ".join([heading.partition(":")[0], *reasons[:1]]).rstrip(".")
        return first_line(_refresh_error(error) or error)


def _credentials() -> Any:
    """Returns None for anonymous access."""
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError
    from google.oauth2.service_account import Credentials

    if (key := os.environ.get(ONLY_KEY_VARIABLE)) is not None:
        try:  # Another type of credentials file could name the machine's identity, a file or a program as its source.
            return Credentials.from_service_account_file(key, scopes=SCOPES) if key else None
        except Exception:  # Its text may quote the file.
            reason = "The tenant's gcs_credentials_file cannot be read as a service account's key."
            raise refusal("STORAGE_REFUSED", reason, "Have the daemon's admin put a JSON key there.") from None
    try:
        return google.auth.default(scopes=SCOPES)[0]
    except Exception as error:
        if isinstance(error, DefaultCredentialsError) and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            return None
        if not isinstance(error, DefaultCredentialsError) and not _is_refusal(error):
            reason = f"The daemon's Google credentials cannot be fetched: {first_line(error)}."
            raise refusal("STORAGE_UNREACHABLE", reason, f"Check {SETTINGS}.") from error
        reason = "The daemon's Google credentials are missing, damaged or revoked."
        fix = "Set its GOOGLE_APPLICATION_CREDENTIALS to a valid file, or unset it."
        raise refusal("STORAGE_REFUSED", reason, fix) from None


def _file_system_class() -> Any:
    # The package's default class would add experimental gRPC clients, with their own endpoints and retries.
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import HttpError

    send = inspect.unwrap(GCSFileSystem._request)  # Without gcsfs's six tries, which can take minutes.

    async def send_once(*arguments: Any, **options: Any) -> Any:
        status, *_ = answer = await send(*arguments, **options)
        if status in PASSING_STATUSES:  # gcsfs would take the text of a 499 for the object.
            raise HttpError({"code": status, "message": "The request was cancelled"})
        return answer

    class BrieflyRetrying(GCSFileSystem):  # type: ignore[misc]
        async def _request(self, *arguments: Any, **options: Any) -> Any:
            for pause in RETRY_PAUSES:
                try:
                    return await send_once(self, *arguments, **options)
                except Exception as error:
                    if isinstance(error, FileNotFoundError) or _is_refusal(error):
                        raise
                await asyncio.sleep(pause)
            return await send_once(self, *arguments, **options)

    return BrieflyRetrying


def _is_refusal(error: Exception) -> bool:
    from gcsfs.retry import HttpError
    from google.auth.exceptions import TransportError

    if refresh := _refresh_error(error):
        return not refresh.retryable and not isinstance(refresh.__cause__, TransportError)
    if isinstance(error, HttpError):
        return int(error.code or 500) < 500 and int(error.code) not in PASSING_STATUSES
    return _is_told_as_text(error)


def _refresh_error(error: Exception) -> Any:
    """gcsfs reports any failure to get a token as a 401, even an outage."""
    from google.auth.exceptions import RefreshError

    return next((each for each in (error, error.__cause__) if isinstance(each, RefreshError)), None)


def _is_told_as_text(error: Exception) -> bool:
    """gcsfs has no class for these two. The first line of each has the URL, and the second the server's reason."""
    return str(error).startswith(("Forbidden: ", "Bad Request: "))
