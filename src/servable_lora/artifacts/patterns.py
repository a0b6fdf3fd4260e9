"""PEFT's `rank_pattern` and `alpha_pattern`: the first key that matches the end of a module's name wins."""

import re
from collections.abc import Mapping
from typing import Generic, TypeVar

from servable_lora.errors import UncheckedError

MAX_EXPRESSIONS = 1000

T = TypeVar("T")

_PLAIN = re.compile(r"(\^?)(\w+(?:\\?\.\w+)*)\$?")
_REPEAT = re.compile(r"(?<!\\)[*+{]")
_GROUP_REPEAT = re.compile(r"(?<!\\)\)[*+{]")


class Patterns(Generic[T]):
    """EVA writes a key for every module, so plain names are looked up, and only true expressions are tried in turn."""

    def __init__(self, patterns: Mapping[str, T] | None) -> None:
        self._values = list((patterns or {}).values())
        self._names: dict[str, int] = {}
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        for order, key in enumerate(patterns or ()):
            if plain := _PLAIN.fullmatch(key):
                self._names.setdefault(plain[1] + plain[2].replace("\\", ""), order)
                continue
            self._expressions.append((order, re.compile(rf"(.*\.)?({key})$")))  # as in PEFT's `get_pattern_key`
            if len(self._expressions) > MAX_EXPRESSIONS:
                raise UncheckedError(f"A pattern has more than {MAX_EXPRESSIONS:,} regular expressions")
            if _GROUP_REPEAT.search(key) or len(_REPEAT.findall(key)) > 4:
                raise UncheckedError(f"The pattern {key[:80]!r} could take very long to match")

    def get(self, module: str, default: T) -> T:
        if not self._values:
            return default
        parts = module.split(".")
        endings = [f"^{module}", *(".".join(parts[first:]) for first in range(len(parts)))]
        none = len(self._values)
        best = min(self._names.get(ending, none) for ending in endings)
        best = next((order for order, key in self._expressions if order < best and key.match(module)), best)
        return default if best == none else self._values[best]
