"""Turns a `ProblemError` into a gRPC status with details."""

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from tunerd_trainer.problems import ProblemError

# A status is sent in a header, whose size clients limit. tunerd's client raises the limit, so it can take more bytes.
MAX_PROBLEMS, MAX_TEXT, MAX_STATUS_BYTES = 40, 1000, 5000


def status_of(code: grpc.StatusCode, error: ProblemError, is_our_client: bool) -> status_pb2.Status:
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
        return status_of(code, ProblemError(problems[:-1]), is_our_client)
    return status
