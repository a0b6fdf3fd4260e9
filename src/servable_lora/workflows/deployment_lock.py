"""Letting one deployment at a time change a name on a server.

No engine can change a name only if it is still what the client has seen. So two deployments could undo each other's
work between any two requests. The operating system frees the lock of a process that is killed.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

import filelock

from servable_lora.errors import NotRunError
from servable_lora.storage.paths import make_cache_folder

WAIT_SECONDS = 60.0


@contextlib.contextmanager
def in_turn(name: str, urls: Sequence[str], timeout: float) -> Iterator[None]:
    """Wait for this machine's other deployments of `name` to these servers. Raises `NotRunError` if they go on."""
    keys = {_key(name, url) for url in urls}
    with contextlib.ExitStack() as locks:
        for key in sorted(keys):  # in one order, so that two never wait for each other
            try:
                lock = filelock.FileLock(make_cache_folder() / "locks" / key, timeout=min(timeout, WAIT_SECONDS))
                locks.enter_context(lock)
            except filelock.Timeout:
                raise NotRunError(f"Another deployment of {name} is running.", "Try again when it has ended.") from None
            except (OSError, NotImplementedError):  # a read-only home folder is no reason not to deploy
                continue
        yield


def _key(name: str, url: str) -> str:
    parts = urlsplit(url)
    place = parts.netloc.lower().replace("localhost", "127.0.0.1") + parts.path
    return hashlib.sha256(f"{name} {place}".encode()).hexdigest()[:32]
