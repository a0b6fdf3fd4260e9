"""Spacing our requests, so that a server's other clients are not kept waiting.

Requests go out in small groups, and a group starts only when the one before has ended. Overlapping ones would never
give up the server's place for an adapter, which may be its only one. While others use the server, each group is
followed by a rest of twice its time, so that they keep most of the server.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from servable_lora.storage.deadlines import in_parallel

T = TypeVar("T")

_GROUP = 8  # a server answers these in one forward pass, nearly as quickly as one
_LONGEST_REST = 4.0
_LOOK_SECONDS = 0.5  # between two looks at whether the server has other clients
_GRACE_SECONDS = 10


class Load(NamedTuple):
    in_flight: int
    total: int
    """The requests that the server has had since its start."""


class Pacer:
    def __init__(self, read_load: Callable[[], Load | None] | None) -> None:
        """`read_load` returns None if the server does not say, and is None for a server that only we use."""
        self.sent = 0
        self.is_busy = False
        """Whether other clients have been seen. They are then expected to come back."""
        self.on_group: Callable[[], None] = lambda: None
        self.on_yield: Callable[[float], None] = lambda seconds: None
        """It is told of the time that we leave to other clients."""
        self._read_load = read_load
        self._from_others: int | None = None
        self._next_look = 0.0
        self._rest_until = 0.0
        self._is_sending = False

    def send(self, request: Callable[[], T]) -> T:
        """Send one request that makes the server compute. Within `send_all` it goes out at once."""
        if self._is_sending:
            return request()
        return self.send_all([request])[0]

    def send_all(self, requests: Sequence[Callable[[], T]], *, one_at_a_time: bool = False) -> list[T]:
        answers: list[T] = []
        while len(answers) < len(requests):
            self._look()
            time.sleep(max(self._rest_until - time.monotonic(), 0))
            waiting = requests[len(answers) :]
            size = 1 if one_at_a_time else _GROUP
            answers += self._send_group(waiting[:size])
        return answers

    def sees_other_clients(self) -> bool:
        self._look()
        return self.is_busy

    def _look(self) -> None:
        """Look for other clients, while none of our own requests is running. If that is not shown, assume some."""
        if self._read_load is None or self.is_busy or time.monotonic() < self._next_look:
            return
        load = self._read_load()
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if load is None or load.in_flight:
            self.is_busy = True
            return

        from_others = load.total - self.sent
        if self._from_others is None:
            self._from_others = from_others
        self.is_busy = from_others > self._from_others

    def _send_group(self, group: Sequence[Callable[[], T]]) -> list[T]:
        started = time.monotonic()
        self.sent += len(group)
        self._is_sending = True
        try:
            answers = in_parallel(group, len(group), grace=_GRACE_SECONDS)
        finally:
            self._is_sending = False

        if self.is_busy:
            rest = min(2 * (time.monotonic() - started), _LONGEST_REST)
            self._rest_until = time.monotonic() + rest
            self.on_yield(rest)
        self.on_group()
        return answers
