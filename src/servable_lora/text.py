"""Small helpers for text, and for the wording of messages."""

import os
import shlex
import unicodedata
from collections.abc import Iterable, Sequence


def some(names: Sequence[str], limit: int = 3) -> str:
    """The first few of `names`: `a, b, c, +5 more`."""
    rest = [f"+{len(names) - limit} more"] if len(names) > limit else []
    return ", ".join([*names[:limit], *rest])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 - these are no paths


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    import difflib  # few calls need it

    return "".join(f"Did you mean {close!r}? " for close in difflib.get_close_matches(word, choices, n=1))


def choices_hint(word: str, choices: Sequence[str]) -> str:
    """A sentence or two that lead from a mistyped word to the right one."""
    return f"{did_you_mean(word, choices)}The choices are {', '.join(choices)}."


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot act on a terminal or forge a line of a log."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else c.encode("unicode_escape").decode() for c in text
    )


def as_argument(path: object) -> str:
    """A path that no command takes for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def shell_command(argv: Iterable[str], *, only_ascii: bool = False) -> str:
    """One printable line that a shell reads back as `argv`. What cannot be printed is written as bash's `$'...'`."""

    def quoted(word: str) -> str:
        if printable(word) == word and (word.isascii() or not only_ascii):
            return shlex.quote(word)
        return "$'{}'".format(
            "".join(chr(b) if 32 <= b < 127 and b not in b"'\\!" else f"\\x{b:02x}" for b in os.fsencode(word))
        )

    return " ".join(map(quoted, argv))
