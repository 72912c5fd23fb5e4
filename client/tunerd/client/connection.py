"""The channel to one daemon: typed errors, deadlines, and calls that survive a daemon restart."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from tunerd.client.credentials import Credentials
from tunerd.errors import FailedError, NotFoundError, RefusedError, TimedOutError, UnreachableError
from tunerd_proto.error_codes import KINDS
from tunerd_proto.v1 import Problem
from tunerd_proto.v1.service_pb2_grpc import TunerServiceStub
from tunerd_proto.version import VERSION

log = logging.getLogger(__name__)

Request = TypeVar("Request")
Response = TypeVar("Response")

TLS_SCHEME = "tls://"
MAX_WAIT = 1e8  # Three years. A much later deadline overflows and expires at once.
RETRY_SECONDS = 0.2
CHANNEL_OPTIONS = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # Despite its name, how long one attempt to connect may take.
    ("grpc.keepalive_time_ms", 30_000),  # A wait is silent for hours, and must notice a host that has vanished.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_metadata_size", 2**20),
    ("grpc.max_receive_message_length", 2**26),
)
# ERRORS is keyed by gRPC status, not by error code, so that errors from a newer daemon or a proxy get a class too.
ERROR_CLASSES = {error.exit_code: error for error in (RefusedError, UnreachableError)}
ERRORS = {kind.status: ERROR_CLASSES.get(kind.exit_code, FailedError) for kind in KINDS} | {"NOT_FOUND": NotFoundError}


class Connection:
    def __init__(self, address: str, credentials: Credentials, reconnect_seconds: float) -> None:
        self.address, self._reconnect_seconds = address, reconnect_seconds
        self._metadata = (("tunerd-version", VERSION), *credentials.metadata())
        if address.startswith(("http://", "https://", "grpc://")):
            raise RefusedError(f"{address} is not a daemon's address. Give HOST:PORT, or {TLS_SCHEME}HOST:PORT.")
        target = address.removeprefix(TLS_SCHEME)
        is_local = target.startswith(("127.", "localhost:", "[::1]", "unix:"))
        options = (*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", not is_local))
        self._tls = tls = None if target.startswith("unix:") else credentials.tls(required=target != address)
        self._channel = grpc.secure_channel(target, tls, options) if tls else grpc.insecure_channel(target, options)
        self.stub = TunerServiceStub(self._channel)
        self._has_answered = False
        self._lost_at = 0.0  # When the current outage began; 0 while the daemon answers.

    def close(self) -> None:
        self._has_answered = False
        self._channel.close()

    def call(
        self, rpc: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request, timeout: float | None = None
    ) -> Response:
        """Sends the same request again if the connection drops, which its `request_id` makes safe."""
        return self._with_retries(lambda left: rpc(request, timeout=left, metadata=self._metadata), timeout)

    def send(
        self, rpc: "grpc.StreamUnaryMultiCallable[Request, Response]", requests: Callable[[], Iterator[Request]]
    ) -> Response:
        """If the connection drops, `requests` is called again and must yield only the rest."""
        return self._with_retries(lambda left: rpc(requests(), metadata=self._metadata), None)

    def pages(self, rpc: "grpc.UnaryUnaryMultiCallable[Any, Any]", request: Any) -> Iterator[Any]:
        while True:
            yield (page := self.call(rpc, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def stream(
        self,
        rpc: "grpc.UnaryStreamMultiCallable[Request, Response]",
        request: Callable[[], Request],
        timeout: float | None = None,
    ) -> Iterator[Response]:
        """If the connection drops, `request` is called again and must ask for only the rest."""
        remaining = _countdown(timeout)
        while True:
            started, responses = time.monotonic(), rpc(request(), timeout=remaining(), metadata=self._metadata)
            try:
                for response in responses:
                    self._has_answered, self._lost_at = True, 0
                    yield response
                return
            except grpc.RpcError as error:
                self._recover(error, started, timeout)
            finally:
                responses.cancel()

    def _with_retries(self, attempt: Callable[[float | None], Response], timeout: float | None) -> Response:
        remaining = _countdown(timeout)
        while True:
            started = time.monotonic()
            try:
                response = attempt(remaining())
            except grpc.RpcError as error:
                self._recover(error, started, timeout)
            else:
                self._has_answered, self._lost_at = True, 0
                return response

    def _recover(self, error: grpc.RpcError, started: float, timeout: float | None) -> None:
        """Returns if the call should be retried, and raises the matching `TunerdError` if not."""
        code, now = error.code(), time.monotonic()
        if (is_late := code == grpc.StatusCode.DEADLINE_EXCEEDED) and timeout is not None:
            raise TimedOutError(f"Gave up waiting after {timeout:g} s.") from None
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise UnreachableError(f"{self.address} is not tunerd, or is older than this client.") from None
        problems = _problems(error)
        # A proxy resets a long call, or ends it at a deadline of its own.
        was_reset = not problems and (is_late or re.search("RST_STREAM|Stream removed", error.details() or ""))
        if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) and not was_reset:
            summary = "" if problems else error.details() or code.name
            raise ERRORS.get(code.name, FailedError)(summary, problems) from None
        # A call that lasted over 10 s must have been connected, so this is a new outage.
        if is_new := not self._lost_at or now - started > 10:
            self._lost_at = now
        if not self._has_answered or now - self._lost_at >= self._reconnect_seconds:
            raise UnreachableError("", [self._unreachable(error.details() or "")]) from None
        if is_new and not was_reset:
            log.warning("Lost the daemon at %s. Trying again for %g s.", self.address, self._reconnect_seconds)
        time.sleep(RETRY_SECONDS)

    def _unreachable(self, details: str) -> Problem:
        reason = f"No daemon answers at {self.address}."
        fix = "Start one with `tunerd serve`, or name another with TUNERD_SERVER or --server."
        if not self._has_answered and re.search(
            "(?i)ssl|tls|socket closed|reset by peer|broken pipe|peer name", details
        ):
            reason = f"The server at {self.address} hung up, or its certificate is not trusted ({details})."
            fix = "If the daemon was stopping, try again. If it serves TLS, set TUNERD_CA_FILE or use tls://HOST:PORT."
            if self._tls:
                files = "TUNERD_CA_FILE, TUNERD_CERT_FILE and TUNERD_KEY_FILE"
                fix = f"Check that the server serves TLS for that host name, and check {files}."
        return Problem(code="UNREACHABLE", reason=reason, fix=fix)


def _countdown(timeout: float | None) -> Callable[[], float | None]:
    started = time.monotonic()
    return lambda: None if timeout is None else min(max(0.0, started + timeout - time.monotonic()), MAX_WAIT)


def _problems(error: grpc.RpcError) -> list[Problem]:
    from google.rpc.status_pb2 import Status  # Here, to keep the CLI's start quick.

    for key, value in error.trailing_metadata() or ():  # type: ignore[misc]
        if key == "grpc-status-details-bin":  # type: ignore[has-type]
            with suppress(DecodeError):
                details = Status.FromString(value).details  # type: ignore[has-type]
                return [Problem.FromString(detail.value) for detail in details if detail.Is(Problem.DESCRIPTOR)]
    return []
