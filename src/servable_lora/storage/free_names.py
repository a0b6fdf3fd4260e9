"""Finding a name that is not taken: `merged`, `merged-2`, `merged-3` and so on."""

import bisect
from collections.abc import Callable
from typing import NamedTuple


class NumberedNames(NamedTuple):
    stem: str
    separator: str = "-"

    def name(self, number: int) -> str:
        if number == 1:
            return self.stem
        return f"{self.stem}{self.separator}{number}"

    def free_number(self, is_taken: Callable[[str], bool]) -> int:
        """Return the number after those that are taken. It asks few questions, since each may go to a bucket."""

        def is_free(number: int) -> bool:
            return not is_taken(self.name(number))

        limit = 1
        while not is_free(limit):
            limit *= 2
        return bisect.bisect_left(range(limit), True, lo=1, key=is_free)

    def free_name(self, is_taken: Callable[[str], bool]) -> str:
        return self.name(self.free_number(is_taken))
