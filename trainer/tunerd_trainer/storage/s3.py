"""S3-compatible storage. The endpoint and the credentials come from this process's environment, as for AWS's tools."""

import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.interface import Backend, File

SCHEME = "s3://"
BLOCK_BYTES = 8 * 2**20
SHA256_KEY = "tunerd-sha256"  # In an object's metadata.
# botocore's attempts within each of s3fs's five. Unlike those of s3fs, they also cover server errors.
RETRIES = {"total_max_attempts": 3, "mode": "standard"}
SETTINGS = "the daemon's AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a tenant's own settings"


class S3(Backend):
    def __init__(self) -> None:
        try:
            from s3fs import S3FileSystem
        except ImportError as error:
            reason = "An s3:// path needs the [s3] extra."
            raise refusal("EXTRA_MISSING", reason, "Install tunerd[server,s3] for the daemon.") from error
        settings = {"retries": RETRIES}
        self._remote = S3FileSystem(skip_instance_cache=True, use_listings_cache=False, config_kwargs=settings)

    def file(self, path: str) -> File | None:
        with suppress(FileNotFoundError), _s3_errors(path):
            try:
                info = self._remote.info(path)
            except PermissionError:  # A policy that allows `fox/*` does not allow the key `fox`.
                bucket, key, _ = self._remote.split_path(path)
                if self._remote.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{key}/", MaxKeys=1).get("Contents"):
                    return None
                raise
            return _file(info) if info["type"] == "file" else None
        return None

    def files(self, folder: str, *, recursive: bool) -> list[File]:
        with _s3_errors(folder):
            found = self._remote.find(folder, detail=True).values() if recursive else self._remote.ls(folder, True)
        if not found:
            raise FileNotFoundError(errno.ENOENT, "No such key", folder)
        return [_file(info) for info in found if info["type"] == "file" and not info["name"].endswith("/")]

    def open(self, path: str) -> BinaryIO:
        with _s3_errors(path):
            file: Any = self._remote.open(path, block_size=BLOCK_BYTES)
        file.read = _s3_errors(path)(file.read)
        return file  # type: ignore[no-any-return]

    def read(self, path: str) -> bytes:
        with _s3_errors(path):
            return bytes(self._remote.cat_file(path, max_concurrency=1))  # Higher concurrency costs a size request.

    def marked_sha256(self, path: str) -> str | None:
        """The checksum that `write` stored: "" if another tool wrote the object, None if it is missing or forbidden."""
        bucket, key, _ = self._remote.split_path(path)
        with _s3_errors(path), suppress(FileNotFoundError, PermissionError):
            return str(self._remote.call_s3("head_object", Bucket=bucket, Key=key)["Metadata"].get(SHA256_KEY, ""))
        return None

    def write(self, source: Path, path: str, sha256: str, on_part: Callable[[], None]) -> None:
        from fsspec import Callback

        with _s3_errors(path, writing=True):
            callback = Callback(hooks={"part": lambda *sizes: on_part()})
            self._remote.put_file(str(source), path, callback=callback, Metadata={SHA256_KEY: sha256})

    def try_writing(self, folder: str) -> None:
        """Starts and aborts a multipart upload, which proves write permission and leaves no object."""
        bucket, key, _ = self._remote.split_path(f"{folder.rstrip('/')}/.tunerd")
        with _s3_errors(folder, writing=True):
            upload = self._remote.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
            with suppress(PermissionError):
                self._remote.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])


def _file(info: Mapping[str, Any]) -> File:
    path, tag = SCHEME + info["name"], info.get("ETag")
    return File(path, info["size"], f"{path} {info['size']} {tag}" if tag else "")


@contextmanager
def _s3_errors(path: str, *, writing: bool = False) -> Iterator[None]:
    """Turns S3 errors into problems, so that an outage is never mistaken for an unusable image."""
    from botocore import exceptions

    try:
        yield
    except FileNotFoundError as error:
        if writing:
            raise refusal("STORAGE_REFUSED", f"The bucket of {path} does not exist.", "Create it.") from error
        raise FileNotFoundError(errno.ENOENT, "No such key", path) from error
    except (PermissionError, exceptions.NoCredentialsError, exceptions.ParamValidationError) as error:
        reason = f"{path} cannot be {'written' if writing else 'read'}: {_first_line(error)}."
        raise refusal("STORAGE_REFUSED", reason, f"Check the path, and {SETTINGS}.") from error
    except Exception as error:  # botocore and aiohttp share no exception class.
        reason = f"{path} cannot be reached: {_first_line(error)}."
        raise refusal("STORAGE_UNREACHABLE", reason, f"Check {SETTINGS}.") from error


def _first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
