"""S3-compatible storage. The endpoint and the credentials come from this process's environment, as for AWS's tools."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.bucket_store import BucketStore
from tunerd_trainer.storage.remote import Fetch

SCHEME = "s3://"
SHA256_KEY = "tunerd-sha256"  # In an object's metadata.
# botocore's attempts within each of s3fs's five. Unlike those of s3fs, they also cover server errors.
RETRIES = {"total_max_attempts": 3, "mode": "standard"}
SETTINGS = "the daemon's AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a tenant's own settings"


class S3(BucketStore):
    scheme, settings, tag_keys = SCHEME, SETTINGS, ("ETag",)

    def __init__(self) -> None:
        try:
            from s3fs import S3FileSystem
        except ImportError as error:
            reason = "An s3:// path needs the [s3] extra."
            raise refusal("EXTRA_MISSING", reason, "Install tunerd[server,s3] for the daemon.") from error
        settings = {"retries": RETRIES}
        self._remote = S3FileSystem(skip_instance_cache=True, use_listings_cache=False, config_kwargs=settings)

    def read(self, path: str) -> bytes:
        with self._errors(path):
            return bytes(self._remote.cat_file(path, max_concurrency=1))  # Higher concurrency costs a size request.

    def marked_sha256(self, path: str) -> str | None:
        """The checksum that `write` stored: "" if another tool wrote the object, None if it is missing or forbidden."""
        bucket, key, _ = self._remote.split_path(path)
        with self._errors(path), suppress(FileNotFoundError, PermissionError):
            return str(self._remote.call_s3("head_object", Bucket=bucket, Key=key)["Metadata"].get(SHA256_KEY, ""))
        return None

    def write(self, source: Path, path: str, sha256: str, on_part: Callable[[], None]) -> None:
        from fsspec import Callback

        with self._errors(path, writing=True):
            callback = Callback(hooks={"part": lambda *sizes: on_part()})
            self._remote.put_file(str(source), path, callback=callback, Metadata={SHA256_KEY: sha256})

    def try_writing(self, folder: str) -> None:
        """Starts and aborts a multipart upload, which proves write permission and leaves no object."""
        bucket, key, _ = self._remote.split_path(f"{folder.rstrip('/')}/.tunerd")
        with self._errors(folder, writing=True):
            upload = self._remote.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
            with suppress(PermissionError):
                self._remote.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

    def _info(self, path: str) -> Mapping[str, Any]:
        try:
            return super()._info(path)
        except PermissionError:  # A policy that allows `fox/*` does not allow the key `fox`.
            bucket, key, _ = self._remote.split_path(path)
            if self._remote.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{key}/", MaxKeys=1).get("Contents"):
                return {"type": "directory"}
            raise

    def _opened(self, path: str) -> tuple[int, Fetch]:
        from s3fs.utils import FileExpired

        file = self._remote.open(path, cache_type="none")  # Each of its requests names the ETag that it opened.

        def fetch(start: int, end: int) -> bytes:
            file.seek(start)
            try:
                return bytes(file.read(end - start))
            except FileExpired as error:
                raise FileNotFoundError(path) from error

        return file.size, fetch

    def _is_refusal(self, error: Exception) -> bool:
        from botocore import exceptions

        return isinstance(error, PermissionError | exceptions.NoCredentialsError | exceptions.ParamValidationError)
