"""Waiting for something that may never return."""

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")


class DeadlineError(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer within {seconds:.3g} s")


def in_background(action: Callable[[], T]) -> "futures.Future[T]":
    """On a daemon thread. An executor's threads would keep Python from exiting."""
    future: futures.Future[T] = futures.Future()
    future.set_running_or_notify_cancel()  # so that nobody can cancel it under the thread

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def uninterrupted(action: Callable[[], T]) -> T:
    """Ctrl-C takes effect once `action` has ended, which it must do by itself. A second Ctrl-C does not wait."""
    future = in_background(action)
    try:
        return future.result()
    finally:
        futures.wait([future])


def in_parallel(actions: Sequence[Callable[[], T]], threads: int, *, grace: float) -> list[T]:
    """After a failure or Ctrl-C no more are begun, and those that are running get `grace` seconds to end."""
    waiting, results = collections.deque(enumerate(actions)), dict[int, T]()

    def work() -> None:
        while (next_one := _take(waiting)) is not None:
            results[next_one[0]] = next_one[1]()

    workers = [in_background(work) for _ in range(threads)]
    try:
        for worker in futures.as_completed(workers):
            worker.result()
    finally:
        waiting.clear()
        futures.wait(workers, grace)
    return [results[number] for number in range(len(actions))]


def _take(waiting: "collections.deque[T]") -> T | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def within(seconds: float, action: Callable[[], T]) -> T:
    """The result of `action`, or `DeadlineError`. The action is then abandoned, and is not interrupted."""
    future = in_background(action)
    if not futures.wait([future], seconds).done:
        raise DeadlineError(seconds)
    return future.result()
