"""Errors that the user can understand and fix, as opposed to bugs."""

import shlex
from collections.abc import Iterable, Sequence

from tunerd_proto.error_codes import kind_of
from tunerd_proto.text import describe
from tunerd_proto.v1 import Problem


class ProblemError(Exception):
    """Carries every cause that was found. `retryable` means that trying again, with nothing changed, may work."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        self.retryable = kind_of(self.problems).retryable
        super().__init__("\n".join(map(describe, self.problems)))


def refusal(code: str, reason: str, fix: str = "", *, field: str = "") -> ProblemError:
    return ProblemError([Problem(code=code, field=field, reason=reason, fix=fix)])


def fixable(code: str, field: str, reason: str, *fixes: Sequence[str]) -> Problem:
    """A problem that any one of `fixes` solves. Each fix is a list of `KEY=VALUE` overrides."""
    fix = ", or ".join(" ".join(f"--set {shlex.quote(each)}" for each in overrides) for overrides in fixes)
    return Problem(code=code, field=field, reason=reason, fix=fix, overrides=fixes[0] if fixes else ())


def problem_from(error: BaseException, code: str, what_failed: str) -> Problem:
    """Wraps any exception, for a place where a failure must not end the run."""
    cause = str(error) if isinstance(error, ProblemError) else f"{type(error).__name__}: {error}"
    return Problem(code=code, reason=f"{what_failed}: {cause}")
