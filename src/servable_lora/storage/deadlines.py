"""Waiting for something that may never return."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")


class DeadlineError(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer within {seconds:.3g} s")


def in_background(action: Callable[[], T]) -> "futures.Future[T]":
    """On a daemon thread. An executor's threads would keep Python from exiting."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def within(seconds: float, action: Callable[[], T]) -> T:
    """The result of `action`, or `DeadlineError`. The action is then abandoned, and is not interrupted."""
    future = in_background(action)
    if not futures.wait([future], seconds).done:
        raise DeadlineError(seconds)
    return future.result()
