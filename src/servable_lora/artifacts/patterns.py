"""The regular expressions of an adapter's config, matched within a time limit."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from servable_lora.errors import UncheckedError
from servable_lora.formats.small_files import MAX_NAME_LENGTH

MAX_EXPRESSIONS = 1000
MAX_EXPRESSION_LENGTH = 100_000
MAX_SECONDS = 2.0
"""The processor time that is allowed to compile a pattern's regular expressions and match them against all modules."""

T = TypeVar("T")

_PLAIN = re.compile(r"(\^?)(\w+(?:\\?\.\w+)*)\$?")
# A repeated group, a large count, or verbose mode, in which the first two can be hidden. Compiling has no time limit.
_EXPANDS = re.compile(r"\)[*+{]|\{[^}]*\d{3}|\(\?[\w-]*x")
_HUGE = re.compile(r"\{[\d,]{0,20}\d{3}|\)\{[\d,]{0,20}\d{2}|\(\?[\w-]{0,20}x")


class Patterns(Generic[T]):
    """A config's `rank_pattern` or `alpha_pattern`. The first key that matches the end of a module's name wins.

    EVA writes a key for every module, so plain names are looked up, and only true expressions are tried in turn.
    """

    def __init__(self, patterns: Mapping[str, T] | None) -> None:
        self._values = list((patterns or {}).values())
        self._names: dict[str, int] = {}
        self._expressions: list[tuple[int, Any]] = []
        self._matches: dict[str, int] = {}

        started = time.thread_time()
        for position, key in enumerate(patterns or ()):
            plain = _PLAIN.fullmatch(key)
            if plain:
                anchor, name = plain.groups()
                self._names.setdefault(anchor + name.replace("\\", ""), position)
                continue

            if len(self._expressions) == MAX_EXPRESSIONS:
                raise UncheckedError(f"A pattern has more than {MAX_EXPRESSIONS:,} regular expressions")
            self._expressions.append((position, _compile(key)))
            if time.thread_time() - started > MAX_SECONDS:
                raise _too_slow()
        self._seconds_left = MAX_SECONDS - (time.thread_time() - started)

    def get(self, module: str, default: T) -> T:
        """Return the value of the first key that matches `module`, or `default` if none does.

        Raises `UncheckedError` once the time is used up, but never for a module that it has answered before.
        """
        if not self._values:
            return default
        if module not in self._matches:
            self._matches[module] = self._first_match(module)

        position = self._matches[module]
        if position == len(self._values):
            return default
        return self._values[position]

    def _first_match(self, module: str) -> int:
        """Return the position of the first key that matches `module`, or the number of keys if none does."""
        parts = module.split(".")
        endings = [".".join(parts[first:]) for first in range(len(parts))]
        first_plain = min(self._names.get(name, len(self._values)) for name in (f"^{module}", *endings))

        for position, expression in self._expressions:
            if position >= first_plain:
                break
            if self._seconds_left <= 0:
                raise _too_slow() from None

            started = time.thread_time()
            try:
                match = expression.match(module, timeout=self._seconds_left)
            except TimeoutError:
                raise _too_slow() from None
            self._seconds_left -= time.thread_time() - started
            if match:
                return position
        return first_plain


def matching(expression: str, names: Sequence[str]) -> set[str]:
    """Return the names that `expression` matches as a whole.

    This is for a `target_modules` or `exclude_modules` that is one regular expression.
    """
    if not names:
        return set()
    import regex

    bare = _without_escapes(expression)
    deadline = time.monotonic() + MAX_SECONDS
    repeated_groups = bare.count(")+") + bare.count("){")
    if len(expression) > MAX_EXPRESSION_LENGTH or repeated_groups > 4 or _HUGE.search(bare):
        raise UncheckedError(f"The regular expression {expression[:80]!r} could take very long to match")

    matched = set()
    try:
        compiled = regex.compile(expression)
        for name in names:
            seconds_left = max(deadline - time.monotonic(), 1e-6)
            if compiled.fullmatch(name, timeout=seconds_left):
                matched.add(name)
    except (TimeoutError, regex.error, RecursionError) as error:
        raise UncheckedError(f"The regular expression {expression[:80]!r} could not be matched ({error})") from None
    return matched


def _compile(key: str) -> Any:
    import regex  # unlike `re`, it can give up. Few configs need it

    bare = _without_escapes(key)
    repetitions = sum(bare.count(symbol) for symbol in "*+{")
    if len(key) > MAX_NAME_LENGTH or _EXPANDS.search(bare) or repetitions > 4:
        raise UncheckedError(f"The pattern {key[:80]!r} could take very long to match")

    expression = rf"(.*\.)?({key})$"  # as in PEFT's `get_pattern_key`
    re.compile(expression)  # raises for syntax that `re`, and so PEFT, does not take
    return regex.compile(expression)


def _without_escapes(expression: str) -> str:
    """Replace each escaped character with a letter, so that it is not taken for an operator."""
    return re.sub(r"\\.", "x", expression, flags=re.DOTALL)


def _too_slow() -> UncheckedError:
    return UncheckedError(f"The regular expressions in rank_pattern or alpha_pattern take more than {MAX_SECONDS:g} s")
