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
    """Run `action` on a daemon thread. An executor's threads would keep Python from exiting."""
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
    """Run `action`, and delay Ctrl-C until it has ended. It must end by itself. A second Ctrl-C does not wait."""
    future = in_background(action)
    try:
        return future.result()
    finally:
        futures.wait([future])


def in_parallel(actions: Sequence[Callable[[], T]], threads: int, *, grace: float) -> list[T]:
    """Run the actions on several threads, and return their results in order.

    After a failure or Ctrl-C, no more actions are started, and those that are running get `grace` seconds to end.
    """
    waiting = collections.deque(enumerate(actions))
    results: dict[int, T] = {}

    def work() -> None:
        while (job := _take(waiting)) is not None:
            number, action = job
            results[number] = action()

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
    """Return the result of `action`, or raise `DeadlineError`. A late action is abandoned, but not interrupted."""
    future = in_background(action)
    if not futures.wait([future], seconds).done:
        raise DeadlineError(seconds)
    return future.result()
