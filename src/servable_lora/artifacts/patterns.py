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
"""Of processor time, to compile a pattern's regular expressions and match them against all modules."""

T = TypeVar("T")

_PLAIN = re.compile(r"(\^?)(\w+(?:\\?\.\w+)*)\$?")
# A repeated group, a large count, or verbose mode, in which the first two can be hidden. Compiling has no time limit.
_EXPANDS = re.compile(r"\)[*+{]|\{[^}]*\d{3}|\(\?[\w-]*x")
_HUGE = re.compile(r"\{[\d,]{0,20}\d{3}|\)\{[\d,]{0,20}\d{2}|\(\?[\w-]{0,20}x")


class Patterns(Generic[T]):
    """`rank_pattern` or `alpha_pattern`: the first key that matches the end of a module's name wins.

    EVA writes a key for every module, so plain names are looked up, and only true expressions are tried in turn.
    """

    def __init__(self, patterns: Mapping[str, T] | None) -> None:
        self._values = list((patterns or {}).values())
        self._names: dict[str, int] = {}
        self._expressions: list[tuple[int, Any]] = []
        self._found: dict[str, int] = {}
        started = time.thread_time()
        for order, key in enumerate(patterns or ()):
            if plain := _PLAIN.fullmatch(key):
                self._names.setdefault(plain[1] + plain[2].replace("\\", ""), order)
                continue
            if len(self._expressions) == MAX_EXPRESSIONS:
                raise UncheckedError(f"A pattern has more than {MAX_EXPRESSIONS:,} regular expressions")
            self._expressions.append((order, _compile(key)))
            if time.thread_time() - started > MAX_SECONDS:
                raise _too_slow()
        self._seconds_left = MAX_SECONDS - (time.thread_time() - started)

    def get(self, module: str, default: T) -> T:
        """Raises `UncheckedError` once the time is used up, but never for a module that it has answered before."""
        if not self._values:
            return default
        if module not in self._found:
            self._found[module] = self._first_match(module)
        return default if self._found[module] == len(self._values) else self._values[self._found[module]]

    def _first_match(self, module: str) -> int:
        parts = module.split(".")
        endings = [f"^{module}", *(".".join(parts[first:]) for first in range(len(parts)))]
        best = min(self._names.get(ending, len(self._values)) for ending in endings)
        for order, expression in (each for each in self._expressions if each[0] < best):
            started = time.thread_time()
            try:
                if self._seconds_left <= 0:
                    raise TimeoutError
                match = expression.match(module, timeout=self._seconds_left)
            except TimeoutError:
                raise _too_slow() from None
            self._seconds_left -= time.thread_time() - started
            if match:
                return order
        return best


def matching(expression: str, names: Sequence[str]) -> set[str]:
    """The names that `target_modules` or `exclude_modules` matches as a whole, where it is one regular expression."""
    if not names:
        return set()
    import regex

    bare, deadline = re.sub(r"\\.", "x", expression, flags=re.DOTALL), time.monotonic() + MAX_SECONDS
    if len(expression) > MAX_EXPRESSION_LENGTH or bare.count(")+") + bare.count("){") > 4 or _HUGE.search(bare):
        raise UncheckedError(f"The regular expression {expression[:80]!r} could take very long to match")
    try:
        compiled = regex.compile(expression)
        return {name for name in names if compiled.fullmatch(name, timeout=max(deadline - time.monotonic(), 1e-6))}
    except (TimeoutError, regex.error, RecursionError) as error:
        raise UncheckedError(f"The regular expression {expression[:80]!r} could not be matched ({error})") from None


def _compile(key: str) -> Any:
    import regex  # unlike `re`, it can give up. Few configs need it

    bare = re.sub(r"\\.", "x", key, flags=re.DOTALL)
    if len(key) > MAX_NAME_LENGTH or _EXPANDS.search(bare) or sum(map(bare.count, "*+{")) > 4:
        raise UncheckedError(f"The pattern {key[:80]!r} could take very long to match")
    re.compile(expression := rf"(.*\.)?({key})$")  # as in PEFT's `get_pattern_key`, which takes only this syntax
    return regex.compile(expression)


def _too_slow() -> UncheckedError:
    return UncheckedError(f"The regular expressions in rank_pattern or alpha_pattern take more than {MAX_SECONDS:g} s")
