"""Run work in the background, so that it does not hold up training."""

from collections.abc import Callable
from concurrent import futures

from servable_lora.storage.deadlines import in_background
from servable_lora.training.log import log_failure


class Background:
    """Runs tasks one after the other, each on a thread that does not keep Python from exiting."""

    def __init__(self) -> None:
        self._last: list[futures.Future[None]] = []

    def add(self, task: str, action: Callable[[], object]) -> None:
        earlier = self._last

        def run() -> None:
            futures.wait(earlier)
            with log_failure(task):
                action()

        self._last = [in_background(run)]

    def wait(self, seconds: float) -> bool:
        """Wait for at most `seconds`, and return whether all tasks have ended."""
        return not futures.wait(self._last, seconds).not_done
