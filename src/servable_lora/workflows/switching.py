"""Giving a name that is in use to another adapter, without failing a request.

The prefix cache goes by an adapter's name and by the text of its path. While requests from before the switch are
running, old and new weights can mix. So the adapter is loaded twice: first under a passing spelling of its path, with
`/.` at the end, and when those requests have ended, under a spelling that no request has used.
"""

import time
from typing import NamedTuple

from servable_lora.engines.server_client import Activity, Client

UNSEEN_REQUEST_SECONDS = 10.0
"""How long earlier requests are given on a server that shows no metrics."""


class Spelling(NamedTuple):
    """A folder's path with `/.` added `dots` times. An odd number is for the middle of a switch."""

    folder: str
    dots: int = 0

    @classmethod
    def of(cls, path: str) -> "Spelling":
        end = len(path)
        while path.endswith("/.", 0, end):
            end -= 2
        return cls(path[:end], (len(path) - end) // 2)

    def __str__(self) -> str:
        if not self.folder.startswith("/"):  # a Hub id has only one spelling
            return self.folder
        return self.folder + "/." * self.dots

    @property
    def is_passing(self) -> bool:
        return self.dots % 2 == 1

    @property
    def passing(self) -> "Spelling":
        """The next spelling with an odd number of dots."""
        if self.is_passing:
            return Spelling(self.folder, self.dots + 2)
        return Spelling(self.folder, self.dots + 1)

    @property
    def unused(self) -> "Spelling":
        """The spelling after `passing`, which has an even number of dots."""
        return Spelling(self.folder, self.passing.dots + 1)


def wait_for_requests(server: Client, name: str, first: Activity | None, seconds: float) -> str | None:
    """Wait for the requests for `name` that were running at `first`. Return a reason if they may not have ended.

    Metrics do not tell requests apart. Where they never stop, the wait is for as long as nearly any of them has taken.
    """
    if first is None:
        time.sleep(min(UNSEEN_REQUEST_SECONDS, seconds))
        return "the server does not show its /metrics"

    started = time.monotonic()
    now = first
    since = max(first.batches.values(), default=0.0)
    while now.in_flight and not _had_batch_without(name, now, since):
        waited = time.monotonic() - started
        enough_have_finished = now.finished - first.finished >= first.in_flight
        if enough_have_finished and waited >= now.longest_seconds:
            break
        if waited >= seconds:
            return f"requests were still running after {seconds:.3g} s"
        time.sleep(min(0.05 + waited / 10, 2))
        now = server.activity() or now
    return None


def _had_batch_without(name: str, activity: Activity, since: float) -> bool:
    """Whether the server has run a batch with no request for `name`, at the time `since` or later."""
    return any(name not in names and last_run >= since for names, last_run in activity.batches.items())


def was_idle(before: Activity | None, after: Activity | None) -> bool:
    """Whether our own single request was the only one between the two moments."""
    if before is None or after is None:
        return False
    if before.in_flight or after.in_flight:
        return False
    return after.finished <= before.finished + 1
