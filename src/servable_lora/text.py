"""Small helpers for the wording of messages."""

from collections.abc import Sequence


def some(names: Sequence[str], limit: int = 3) -> str:
    """The first few of `names`: `a, b, c, +5 more`."""
    rest = [f"+{len(names) - limit} more"] if len(names) > limit else []
    return ", ".join([*names[:limit], *rest])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot act on the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
