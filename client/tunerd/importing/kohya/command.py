"""Splits a command line into its script and its flags."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from tunerd.errors import RefusedError
from tunerd.importing.kohya.given import ARGUMENT_LISTS, Given

SCRIPT = re.compile(r"(?:.*[/\\])?(\w*(?:train|fine_tune)\w*)\.py")
LIST_FLAGS = (*ARGUMENT_LISTS, "text_encoder_lr", "base_weights", "base_weights_multiplier")
# A line goes on after bash's, PowerShell's or cmd's mark, or if the next one starts with a flag.
CONTINUATION = re.compile(r"\s[\\`^][ \t]*\r?\n|\n(?=\s*--)")
VARIABLE = re.compile(r"\$[{(]?\w+[})]?|%[A-Za-z_]\w*%")


def command_in(text: str, origin: Path) -> list[str]:
    """The words of the one training command in a script or in pasted text. Nothing is run."""
    lines = [line for line in text.splitlines() if not re.match(r"\s*(#|::|rem\s)", line, re.IGNORECASE)]
    lines = CONTINUATION.sub(" ", "\n".join(lines)).splitlines()
    commands = [line for line in lines if re.search(r"(train|fine_tune)\w*\.py\b|^\s*--", line)]
    if len(commands) != 1:
        raise RefusedError(f"{origin} has {len(commands)} training commands. Give one, or a .toml or .json config.")
    if variable := VARIABLE.search(commands[0]):
        fix = "In that script, put `tunerd import kohya` before the command, and run it."
        raise RefusedError(f"The command in {origin} uses {variable[0]}, which only its shell can fill in. {fix}")
    return split(commands[0], backslash_escapes=origin.suffix == ".sh")


def split(command: str, *, backslash_escapes: bool = False) -> list[str]:
    """Unless `backslash_escapes`, a backslash is part of a Windows path."""
    lexer = shlex.shlex(re.sub(r"\s#[^\"']*$", "", command), posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", "\\" if backslash_escapes else ""
    try:
        return list(lexer)
    except ValueError:
        raise RefusedError("The command has a quotation mark that is not closed.") from None


def add_flags(given: Given, words: Sequence[str]) -> None:
    """`words` must start with a flag."""
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            flags.append((name, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise RefusedError(f"{word!r} is not a flag. kohya's flags start with --.")
    for name, values in flags:
        if name == "set":
            raise RefusedError("--set is tunerd's option, so it must come before the `--`.")
        if len(values) > 1 and name not in LIST_FLAGS:
            raise RefusedError(f"--{name} is followed by {len(values)} values. Put a value that has spaces in quotes.")
        given.add(name, f"--{name}", values if name in LIST_FLAGS else next(iter(values), "true"))
