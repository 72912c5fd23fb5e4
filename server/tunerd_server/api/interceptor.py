"""Wraps every RPC: checks the caller and the limits, records metrics, and turns a `ProblemError` into a status."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health
from grpc_status import rpc_status

from tunerd_proto.error_codes import kind_of
from tunerd_proto.v1.service_pb2 import DESCRIPTOR, WaitOperationRequest
from tunerd_proto.version import VERSION
from tunerd_server.api.peers import is_own_user
from tunerd_server.api.tokens import Tokens
from tunerd_server.telemetry.metrics import Metrics
from tunerd_server.telemetry.redaction import Redactor
from tunerd_trainer.core.files import is_disk_full
from tunerd_trainer.problems import ProblemError, problem_from, refusal

log = logging.getLogger(__name__)

# A status is sent in a header, whose size clients limit. tunerd's client raises the limit, so it can take more bytes.
MAX_PROBLEMS, MAX_TEXT, MAX_STATUS_BYTES = 40, 1000, 5000

SERVICE = DESCRIPTOR.services_by_name["TunerService"]

Handler = Any


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, metrics: Metrics, tokens: Tokens, redactor: Redactor, max_streams: int) -> None:
        self._metrics, self._tokens, self._redactor, self._max_streams = metrics, tokens, redactor, max_streams
        self._streams, self._awaited = 0, set[str]()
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
        authorization = str(dict(details.invocation_metadata or ()).get("authorization", ""))
        if denial := self._tokens.denial(authorization, only_reads=only_reads):
            return grpc.stream_stream_rpc_method_handler(partial(self._deny, method, denial))  # No request is read.
        if not rpc:
            return handler
        is_long = rpc.client_streaming or rpc.server_streaming or method.startswith("Wait")
        call = partial(self._call, method, is_long)

        async def unary(request: Message, context: Any) -> Any:
            async with call(request, context):
                return await handler.unary_unary(request, context)

        async def stream(request: Message, context: Any) -> AsyncIterator[Message]:
            async with call(request, context):
                async for response in handler.unary_stream(request, context):
                    yield response

        async def client_stream(requests: AsyncIterator[Message], context: Any) -> Any:
            async def checked() -> AsyncIterator[Message]:
                async for request in requests:
                    _require_known_fields(request, context)
                    yield request

            async with call(Empty(), context):
                return await handler.stream_unary(checked(), context)

        codecs = (handler.request_deserializer, handler.response_serializer)
        if handler.request_streaming:
            return grpc.stream_unary_rpc_method_handler(client_stream, *codecs)
        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, *codecs)
        return grpc.unary_unary_rpc_method_handler(unary, *codecs)

    async def _deny(self, method: str, denial: ProblemError, requests: object, context: Any) -> None:
        async with self._call(method, False, Empty(), context):
            raise denial

    @asynccontextmanager
    async def _call(self, method: str, is_long: bool, request: Message, context: Any) -> AsyncIterator[None]:
        started, code = time.perf_counter(), grpc.StatusCode.OK
        try:
            if self._own_address and not is_own_user(context.peer(), self._own_address):
                fix = "Connect as that user, or start the daemon with --token-file or --no-auth."
                raise refusal("PERMISSION_DENIED", "The daemon accepts only the user who started it.", fix)
            _require_known_fields(request, context)
            with (
                self._count_stream(request) if is_long else nullcontext()
            ):  # Short calls, such as a cancel, get through.
                yield
        except (asyncio.CancelledError, GeneratorExit):
            code = grpc.StatusCode.CANCELLED
            raise
        except Exception as error:
            if not isinstance(error, ProblemError) and is_disk_full(error):
                error = refusal("DISK_FULL", "The daemon's disk is full.", "Free some disk space, or delete a run.")
            if not isinstance(error, ProblemError):
                log.exception("%s failed", method)
                error = ProblemError([problem_from(error, "INTERNAL", "The daemon failed")])
            code = grpc.StatusCode[kind_of(error.problems).status]
            self._redactor.clean(error.problems)
            is_our_client = "tunerd-version" in dict(context.invocation_metadata())
            status = _status(code, ProblemError(error.problems), is_our_client)
            await context.abort_with_status(rpc_status.to_status(status))
        finally:
            self._metrics.observe_rpc(method, code.name, time.perf_counter() - started)

    @contextmanager
    def _count_stream(self, request: Message) -> Iterator[None]:
        """Enforces --max-streams. An operation's first waiter is exempt, since the operation will run regardless."""
        with ExitStack() as stack:
            if isinstance(request, WaitOperationRequest) and request.operation_id not in self._awaited:
                self._awaited.add(request.operation_id)
                stack.callback(self._awaited.remove, request.operation_id)
            elif self._streams >= self._max_streams:
                reason = f"The daemon has {self._max_streams:,} streams and waits open, which is its limit."
                raise refusal("TOO_MANY_STREAMS", reason, "Try again later, or raise the daemon's --max-streams.")
            self._streams += 1
            try:
                yield
            finally:
                self._streams -= 1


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


def _status(code: grpc.StatusCode, error: ProblemError, is_our_client: bool) -> status_pb2.Status:
    problems = error.problems[:MAX_PROBLEMS]
    for problem in problems:
        problem.ClearField("stack")
        problem.reason, problem.fix = problem.reason[:MAX_TEXT], problem.fix[:MAX_TEXT]
    standard: Message = error_details_pb2.ErrorInfo(reason=problems[0].code, domain="tunerd")
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        violations = [{"field": each.field, "reason": each.code, "description": each.reason} for each in problems]
        standard = error_details_pb2.BadRequest(field_violations=violations)
    status = status_pb2.Status(code=code.value[0], message=str(error)[:MAX_TEXT])
    for detail in (standard, *problems):
        status.details.add().Pack(detail)
    if not is_our_client and status.ByteSize() > MAX_STATUS_BYTES and len(problems) > 1:
        return _status(code, ProblemError(problems[:-1]), is_our_client)
    return status
