"""Faults that the user can understand and mend, as opposed to bugs."""

import shlex
from collections.abc import Iterable, Sequence

from tunerd_proto.v1.run_pb2 import Problem


class ProblemError(Exception):
    """Carries every cause found. `transient` means that trying again, with nothing changed, may work."""

    def __init__(self, problems: Iterable[Problem], *, transient: bool = False) -> None:
        self.problems = tuple(problems)
        self.transient = transient
        super().__init__("\n".join(map(describe, self.problems)))


def refusal(code: str, reason: str, fix: str = "", *, field: str = "", transient: bool = False) -> ProblemError:
    return ProblemError([Problem(code=code, field=field, reason=reason, fix=fix)], transient=transient)


def mendable(code: str, field: str, reason: str, *remedies: Sequence[str]) -> Problem:
    """A problem that any one of `remedies` mends. Each is a list of `KEY=VALUE` overrides."""
    fix = ", or ".join(" ".join(f"--set {shlex.quote(each)}" for each in remedy) for remedy in remedies)
    return Problem(code=code, field=field, reason=reason, fix=fix, overrides=remedies[0] if remedies else ())


def describe(problem: Problem) -> str:
    field = f"{problem.field}: " if problem.field else ""
    return f"{field}{problem.reason} {problem.fix}".strip()


def problem_from(error: BaseException, code: str, what_failed: str) -> Problem:
    """Wraps any exception, for a place where a failure must not end the run."""
    cause = str(error) if isinstance(error, ProblemError) else f"{type(error).__name__}: {error}"
    return Problem(code=code, reason=f"{what_failed}: {cause}")
