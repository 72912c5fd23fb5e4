"""Wraps every RPC: checks the caller and the limits, records metrics and denials, and turns errors into statuses."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health
from grpc_status import rpc_status

from tunerd_proto.error_codes import kind_of
from tunerd_proto.names import SEPARATOR, qualified
from tunerd_proto.v1.service_pb2 import DESCRIPTOR, WaitOperationRequest
from tunerd_proto.version import VERSION
from tunerd_server.api.callers import UNKNOWN_CALLER, Caller, Tokens, bearer_token
from tunerd_server.api.peers import is_own_user
from tunerd_server.api.statuses import status_of
from tunerd_server.store.database import daemon_disk_full
from tunerd_server.telemetry.audit import AuditTrail
from tunerd_server.telemetry.fleet import FleetMetrics
from tunerd_server.telemetry.redaction import Redactor
from tunerd_trainer.core.files import is_disk_full
from tunerd_trainer.problems import ProblemError, problem_from, refusal

log = logging.getLogger(__name__)

SERVICE = DESCRIPTOR.services_by_name["TunerService"]
MAX_REASON = 500
DENIAL_STATUSES = ("UNAUTHENTICATED", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED")

Handler = Any


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(
        self, metrics: FleetMetrics, audit: AuditTrail, tokens: Tokens, redactor: Redactor, max_streams: int
    ) -> None:
        self._metrics, self._audit, self._tokens, self._redactor = metrics, audit, tokens, redactor
        self._max_streams, self._streams, self._awaited = max_streams, Counter[str](), set[tuple[str, str]]()
        self._own_address = ""

    def admit_only_own_user(self, address: str) -> None:
        """`address` is the loopback address on which the daemon listens."""
        self._own_address = address

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Handler]], details: grpc.HandlerCallDetails
    ) -> Handler:
        handler = await continuation(details)
        service, _, method = details.method.rpartition("/")
        if handler is None or service == f"/{health.SERVICE_NAME}":
            return handler
        rpc = SERVICE.methods_by_name[method] if service == f"/{SERVICE.full_name}" else None  # None for reflection.
        only_reads = not rpc or rpc.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
        caller = UNKNOWN_CALLER
        try:
            caller = self._tokens.caller(_authorization(details.invocation_metadata))
            if not (caller.may_write or only_reads):
                raise refusal("PERMISSION_DENIED", "This token may only read.", "Use a full-access token.")
        except ProblemError as denial:  # No request is read.
            return grpc.stream_stream_rpc_method_handler(partial(self._deny, method, caller, denial))
        if not rpc:
            return handler
        is_long = rpc.client_streaming or rpc.server_streaming or method.startswith("Wait")
        return _wrapped(handler, partial(self._call, method, caller, is_long))

    async def _deny(self, method: str, caller: Caller, denial: ProblemError, requests: object, context: Any) -> None:
        async with self._call(method, caller, False, Empty(), context):
            raise denial

    @asynccontextmanager
    async def _call(
        self, method: str, caller: Caller, is_long: bool, request: Any, context: Any
    ) -> AsyncIterator[Caller]:
        started, code = time.perf_counter(), grpc.StatusCode.OK
        if not caller.name and (names := context.auth_context().get("x509_common_name")):
            caller = replace(caller, name=names[0].decode(errors="replace"))
        try:
            if self._own_address and not is_own_user(context.peer(), self._own_address):
                caller, fix = (
                    UNKNOWN_CALLER,
                    "Connect as that user, or start the daemon with --token-file or --no-auth.",
                )
                raise refusal("PERMISSION_DENIED", "The daemon accepts only the user who started it.", fix)
            _require_known_fields(request, context)
            if reason := getattr(request, "reason", ""):
                request.reason = _checked_reason(self._redactor_for(context).text(reason))
            # Short calls, such as a cancel, get through.
            with self._count_stream(caller.tenant, request) if is_long else nullcontext():
                yield caller
        except (asyncio.CancelledError, GeneratorExit):
            code = grpc.StatusCode.CANCELLED
            raise
        except Exception as raised:
            problems = _as_problem_error(raised, method).problems
            code = grpc.StatusCode[kind_of(problems).status]
            self._redactor_for(context).clean(problems)
            self._audit_if_denied(method, caller, request, error := ProblemError(problems), context)
            is_our_client = "tunerd-version" in dict(context.invocation_metadata())
            await context.abort_with_status(rpc_status.to_status(status_of(code, error, is_our_client)))
        finally:
            self._metrics.observe_rpc(method, code.name, time.perf_counter() - started)

    def _redactor_for(self, context: Any) -> Redactor:
        return self._redactor.including(bearer_token(_authorization(context.invocation_metadata())))

    def _audit_if_denied(self, method: str, caller: Caller, request: Any, error: ProblemError, context: Any) -> None:
        """Records a caller or a path that is not allowed, a limit, a name in another tenant, and any refused change."""
        name = self._redactor_for(context).text(getattr(request, "run_id", "") or getattr(request, "operation_id", ""))
        cause = next((each for each in error.problems if each.code == "PATH_NOT_ALLOWED"), None)
        is_denial = cause or kind_of(error.problems).status in DENIAL_STATUSES or SEPARATOR in name
        if is_denial or hasattr(request, "request_id"):
            cause, run = (
                cause or error.problems[0],
                name if SEPARATOR in name or not name else qualified(caller.tenant, name),
            )
            self._audit.denial(caller.principal, method, cause.code, peer=context.peer(), run=run, detail=cause.reason)

    @contextmanager
    def _count_stream(self, tenant: str, request: Message) -> Iterator[None]:
        """Enforces --max-streams for each tenant. An operation's first waiter is exempt, since it runs regardless."""
        with ExitStack() as stack:
            if isinstance(request, WaitOperationRequest) and (tenant, request.operation_id) not in self._awaited:
                self._awaited.add(awaited := (tenant, request.operation_id))
                stack.callback(self._awaited.remove, awaited)
            elif self._streams[tenant] >= self._max_streams:
                reason = f"The daemon has {self._max_streams:,} streams and waits open for you, which is its limit."
                raise refusal("TOO_MANY_STREAMS", reason, "Try again later, or raise the daemon's --max-streams.")
            self._streams[tenant] += 1
            try:
                yield
            finally:
                self._streams[tenant] -= 1


def _wrapped(handler: Handler, call: Callable[[Message, Any], Any]) -> Handler:
    """The service's method runs within `call`, and gets the caller that it yields in place of the context."""

    async def unary(request: Message, context: Any) -> Any:
        async with call(request, context) as caller:
            return await handler.unary_unary(request, caller)

    async def stream(request: Message, context: Any) -> AsyncIterator[Message]:
        async with call(request, context) as caller, aclosing(handler.unary_stream(request, caller)) as responses:
            async for response in responses:
                yield response

    async def client_stream(requests: AsyncIterator[Message], context: Any) -> Any:
        async def checked() -> AsyncIterator[Message]:
            async for request in requests:
                _require_known_fields(request, context)
                yield request

        async with call(Empty(), context) as caller:
            return await handler.stream_unary(checked(), caller)

    codecs = (handler.request_deserializer, handler.response_serializer)
    if handler.request_streaming:
        return grpc.stream_unary_rpc_method_handler(client_stream, *codecs)
    if handler.response_streaming:
        return grpc.unary_stream_rpc_method_handler(stream, *codecs)
    return grpc.unary_unary_rpc_method_handler(unary, *codecs)


def _authorization(metadata: Any) -> str:
    return str(dict(metadata or ()).get("authorization", ""))


def _as_problem_error(error: Exception, method: str) -> ProblemError:
    if isinstance(error, ProblemError):
        return error
    if is_disk_full(error):
        return daemon_disk_full()
    log.error("%s failed", method, exc_info=error)
    return ProblemError([problem_from(error, "INTERNAL", "The daemon failed")])


def _checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON:
        fix = f"Shorten it to {MAX_REASON}."
        raise refusal("OUT_OF_RANGE", f"The reason has {len(reason):,} characters.", fix, field="reason")
    return reason


def _require_known_fields(request: Message, context: Any) -> None:
    """protobuf would silently drop a newer client's setting."""
    if unknown := list(_unknown_fields(request, type(request).__name__)):
        client = dict(context.invocation_metadata()).get("tunerd-version", "sent no version")
        versions = f"The daemon is version {VERSION}, and the client {client}"
        reason = f"{versions}. The daemon does not know {' or '.join(unknown[:5])}."
        raise refusal("UNKNOWN_FIELD", reason, "Upgrade the daemon, or leave out the newer settings.")


def _unknown_fields(message: Message, path: str) -> Iterator[str]:
    unknown: Any = UnknownFieldSet(message)
    yield from (f"field {field.field_number} of {path}" for field in unknown)
    for field, value in message.ListFields():
        for item in value if field.is_repeated else [value]:
            if isinstance(item, Message):
                yield from _unknown_fields(item, f"{path}.{field.name}")
