"""Small helpers for text, and for the wording of messages."""

import os
import shlex
import unicodedata
from collections.abc import Iterable, Sequence


def some(names: Sequence[str], limit: int = 3) -> str:
    """Return the first few of `names`, as in `a, b, c, +5 more`."""
    shown = list(names[:limit])
    if len(names) > limit:
        shown.append(f"+{len(names) - limit} more")
    return ", ".join(shown)


def count(number: int, noun: str) -> str:
    if number == 1:
        return f"{number} {noun}"
    return f"{number} {noun}s"


def common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 - these are not paths


def common_end(one: str, other: str) -> str:
    return common_start(one[::-1], other[::-1])[::-1]


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    import difflib  # few calls need it

    matches = difflib.get_close_matches(word, choices, n=1)
    if not matches:
        return ""
    return f"Did you mean {matches[0]!r}? "


def choices_hint(word: str, choices: Sequence[str]) -> str:
    """Return a sentence or two that lead from a mistyped word to the right one."""
    return f"{did_you_mean(word, choices)}The choices are {', '.join(choices)}."


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot act on a terminal or forge a line of a log."""
    pieces = []
    for character in text:
        if character.isprintable() or unicodedata.category(character) == "Zs":
            pieces.append(character)
        else:
            pieces.append(character.encode("unicode_escape").decode())
    return "".join(pieces)


def as_argument(path: object) -> str:
    """Return the path in a form that no command mistakes for a flag."""
    if str(path).startswith("-"):
        return f"./{path}"
    return str(path)


def shell_command(argv: Iterable[str], *, only_ascii: bool = False) -> str:
    """Return one printable line that a shell reads back as `argv`.

    A word that cannot be printed is written as bash's `$'...'`.
    """
    words = []
    for word in argv:
        is_printable = printable(word) == word
        if is_printable and (word.isascii() or not only_ascii):
            words.append(shlex.quote(word))
        else:
            words.append(_quote_with_escapes(word))
    return " ".join(words)


def _quote_with_escapes(word: str) -> str:
    escaped = ""
    for byte in os.fsencode(word):
        if 32 <= byte < 127 and byte not in b"'\\!":
            escaped += chr(byte)
        else:
            escaped += f"\\x{byte:02x}"
    return f"$'{escaped}'"
