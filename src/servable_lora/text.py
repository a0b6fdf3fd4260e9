"""Small helpers for the wording of messages."""

import difflib
from collections.abc import Sequence


def some(names: Sequence[str], limit: int = 3) -> str:
    """The first few of `names`: `a, b, c, +5 more`."""
    rest = [f"+{len(names) - limit} more"] if len(names) > limit else []
    return ", ".join([*names[:limit], *rest])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    return "".join(f"Did you mean {close!r}? " for close in difflib.get_close_matches(word, choices, n=1))


def choices_hint(word: str, choices: Sequence[str]) -> str:
    """A sentence or two that lead from a mistyped word to the right one."""
    return f"{did_you_mean(word, choices)}The choices are {', '.join(choices)}."


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot act on the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
