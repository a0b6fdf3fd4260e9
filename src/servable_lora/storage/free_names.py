"""Finding a name that is not taken: `merged`, `merged-2`, `merged-3` and so on."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class NumberedNames:
    stem: str
    separator: str = "-"

    def name(self, number: int) -> str:
        if number == 1:
            return self.stem
        return f"{self.stem}{self.separator}{number}"

    def __iter__(self) -> Iterator[str]:
        return map(self.name, itertools.count(1))

    def free_name(self, is_taken: Callable[[str], bool]) -> str:
        """Return the first name that is free."""
        return next(name for name in self if not is_taken(name))

    def free_number(self, is_taken: Callable[[str], bool]) -> int:
        """Return the number of a free name, with few questions, for a bucket. It may pass over a gap."""

        def is_free(number: int) -> bool:
            return not is_taken(self.name(number))

        limit = 1
        while not is_free(limit):
            limit *= 2
        return bisect.bisect_left(range(limit), True, lo=1, key=is_free)
