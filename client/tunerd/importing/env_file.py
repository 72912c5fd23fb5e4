"""Reads the variables that a shell file sets. Nothing in it is ever run."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

WORD = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\$\(\([^()]*\)\)|\\.|[^\s;'"\\])"""
# A statement ends at a line's end, a semicolon or a comment, unless that is in quotes.
STATEMENT = re.compile(rf"(?:[\s;]|#[^\n]*)*+((?:{WORD}|[ \t]++(?!#))++|[^\n]+)", re.DOTALL)
ASSIGNMENT = re.compile(rf"(?:export\s+)?([A-Za-z_]\w*)(\+?)=({WORD}*+)", re.DOTALL)
TEST = re.compile(rf"(!\s+)?\[\[?\s+(?:(-[nz])\s+({WORD}++)|({WORD}++)\s+(==?|!=)\s+({WORD}++))\s+\]\]?")
PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|((?:[^'"\\]|\\.)+)""", re.DOTALL)
EXPANSION = re.compile(r"\\([$`\"\\ '])|\$\(\((.*?)\)\)|\$\{(\w+)(?::?-([^}$`]*))?\}|\$([A-Za-z_]\w*)|(`|\$[({])")
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
}
MAX_VALUE_LENGTH = 2**16


@dataclass
class EnvFile:
    variables: dict[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # The variables that other statements read.
    unread: list[tuple[int, str]] = field(default_factory=list)  # The line of each skipped statement, and why.

    def expand(self, word: str, owner: str = "") -> str:
        def value_of(name: str, fallback: str | None = None) -> str:
            self.used.add(name)
            if name not in self.variables and name != "HOME" and fallback is None and owner not in ("", name):
                raise ValueError(f"${name} is not set in the file")
            return self.variables.get(name) or fallback or (str(Path.home()) if name == "HOME" else "")

        def replace(match: re.Match[str]) -> str:
            escaped, sum_, braced, fallback, bare, _ = match.groups()
            if sum_ and (parts := re.fullmatch(r"\s*\$?(\w+)\s*([-+*/])\s*\$?(\w+)\s*", sum_)):
                left, right = (int(side if side.isdigit() else value_of(side)) for side in (parts[1], parts[3]))
                return str(ARITHMETIC[parts[2]](left, right))
            if not (escaped or braced or bare):
                raise ValueError("its value would have to be computed by a shell")
            return escaped or value_of(braced or bare, fallback)

        text = "".join(piece[1] or EXPANSION.sub(replace, piece[2] or piece[3] or "") for piece in PIECE.finditer(word))
        if len(text) > MAX_VALUE_LENGTH:
            raise ValueError("its value is too long")
        return text

    def is_true(self, condition: str) -> bool:
        return any(all(map(self._test, each.split("&&"))) for each in condition.split("||"))

    def _test(self, text: str) -> bool:
        if not (test := TEST.fullmatch(text.strip())):
            raise ValueError("only a shell could evaluate the condition, so the rest of this `if` is not read")
        negated, unary, operand, left, relation, right = test.groups()
        if unary:
            return (bool(self.expand(operand)) == (unary == "-n")) != bool(negated)
        return ((self.expand(left) == self.expand(right)) == (relation != "!=")) != bool(negated)


def read_env(text: str) -> EnvFile:
    env, text = EnvFile(), text.replace("\r\n", "\n").replace("\\\n", "")
    branches: list[str] = []  # For each open `if`: "taken" (in its branch), "pending" (none yet) or "done".
    for match in STATEMENT.finditer(f"{text}\nthen"):  # The last word keeps a final comment from being a statement.
        statement = re.sub(r"^then\b\s*", "", match[1].strip())
        keyword, _, condition = statement.partition(" ")
        try:
            if keyword == "if":
                branches.append("pending" if set(branches) <= {"taken"} else "done")
            if keyword in ("if", "elif", "else") and branches:
                is_pending, branches[-1] = branches[-1] == "pending", "done"
                if is_pending:
                    branches[-1] = "taken" if keyword == "else" or env.is_true(condition) else "pending"
                statement = condition.strip() if keyword == "else" else ""
            if keyword == "fi" and branches:
                branches.pop()
            elif statement and set(branches) <= {"taken"}:
                _assign(env, statement)
        except (ValueError, ZeroDivisionError) as error:
            subject = re.match(r"(?:export\s+)?(\w*)", statement or keyword)
            env.unread.append((text.count("\n", 0, match.start(1)) + 1, f"{subject and subject[1]}: {error}"))
    return env


def _assign(env: EnvFile, statement: str) -> None:
    if assignment := ASSIGNMENT.fullmatch(statement):
        name, appends, word = assignment.groups()
        earlier = env.variables.get(name, "") if appends else ""
        env.variables[name] = earlier + env.expand(word, "" if name.endswith("_ARGS") else name)
    elif not re.fullmatch(r"export \w+|set [-+]\w+", statement):
        raise ValueError("this is a command, and commands are never run")
