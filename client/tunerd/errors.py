"""The client's exceptions. Each class carries the exit code that the CLI uses for it."""

from collections.abc import Iterable

from tunerd_proto.error_codes import ERROR_CODES, INVALID
from tunerd_proto.text import describe
from tunerd_proto.v1 import Problem


class TunerdError(Exception):
    """`problems` lists every cause, each with a stable `code`, the `field` at fault, a `reason` and a `fix`."""

    exit_code = 1

    def __init__(self, summary: str = "", problems: Iterable[Problem] = ()) -> None:
        self.summary, self.problems = summary, tuple(problems)
        causes = [describe(problem, multiline=True) for problem in self.problems]
        if len(causes) > 1 or (causes and summary):
            causes = ["  " + cause.replace("\n", "\n  ") for cause in causes]
            summary = summary or f"There are {len(causes)} problems."
        super().__init__("\n".join(filter(None, [summary, *causes])))


class FailedError(TunerdError):
    """A run or an operation was accepted, and then failed or was cancelled."""


class GateError(FailedError):
    """A run trained to its end, and its result missed one of the spec's `gates`."""

    exit_code = ERROR_CODES["GATE_MISSED"].exit_code


class RefusedError(TunerdError):
    """The request is invalid, or not possible in the current state. Nothing was changed."""

    exit_code = INVALID.exit_code


class NotFoundError(RefusedError):
    """The daemon has no such run, operation or artifact."""


class UnreachableError(TunerdError):
    """The daemon does not answer, or denied access."""

    exit_code = ERROR_CODES["UNREACHABLE"].exit_code


class TimedOutError(TunerdError, TimeoutError):
    """A wait timed out. The run or operation continues."""

    exit_code = 5
