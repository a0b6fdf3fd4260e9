"""The resolver's decision: which folder a requested name means, and whether this server may load it."""

import dataclasses
import os
import re
import threading
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from servable_lora.artifacts.discovery import Location, locate_last
from servable_lora.artifacts.folder_names import COPIES_FOLDER
from servable_lora.engines.launcher import ServedAdapter
from servable_lora.errors import RefusalError, UsageError
from servable_lora.rules import EngineModel
from servable_lora.storage.deadlines import in_background, within
from servable_lora.storage.object_storage import Bucket, is_url
from servable_lora.storage.paths import expanded, make_cache_folder
from servable_lora.workflows.copies import Copies, versioned_name
from servable_lora.workflows.measuring import checks_on
from servable_lora.workflows.on_server import is_own_base
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.reporting import report_of

ANSWER_SECONDS = 600
REMEMBERED_SECONDS = 30
"""For this many seconds after a refusal, a request for the same name reads no file."""
_AT_ONCE = 2
_WAITING = 64
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}(/[A-Za-z0-9][\w.-]{0,63}){0,2}", re.ASCII)


class Admission:
    """Decides which adapters a server may load.

    `admit` is called on the server's event loop, so it hands all work to a few threads.
    """

    def __init__(self, root: str) -> None:
        self._root: Bucket | Path
        if is_url(root):
            self._root = Bucket(root)
        else:
            self._root = expanded(root).resolve()
        if isinstance(self._root, Path) and not self._root.is_dir():
            raise UsageError(f"{root} is not a folder. Set SERVABLE_LORA_ADAPTERS to the one that holds the adapters.")

        self._refused: dict[str, float] = {}
        self._running = threading.Semaphore(_AT_ONCE)
        self._waiting = threading.Semaphore(_WAITING)

    def admit(self, name: str, base: str, engine: EngineModel) -> "Future[ServedAdapter | None]":
        """Start to verify the adapter of this name, and return the future result.

        The result is None, without a reason, for a name that cannot be an adapter's or that has just been refused.
        """
        self._forget_old_refusals()
        if not _NAME.fullmatch(name) or name in self._refused:
            nothing: Future[ServedAdapter | None] = Future()
            nothing.set_result(None)
            return nothing

        if not self._waiting.acquire(blocking=False):
            raise RefusalError(f"{_WAITING} other names are being looked up.", "Try again.")
        verify = partial(self._in_turn, name, base, engine)
        return in_background(partial(within, ANSWER_SECONDS, verify))

    def _forget_old_refusals(self) -> None:
        refused = self._refused.copy()  # other threads may add to it
        self._refused = {name: until for name, until in refused.items() if until > time.monotonic()}

    def _in_turn(self, name: str, base: str, engine: EngineModel) -> ServedAdapter:
        try:
            with self._running:
                return self._verified(name, base, engine)
        except Exception:
            self._refused[name] = time.monotonic() + REMEMBERED_SECONDS
            raise
        finally:
            self._waiting.release()

    def _verified(self, name: str, base: str, engine: EngineModel) -> ServedAdapter:
        (facts,) = Reader(base).read_found(name, [self._locate(name)])
        if facts.is_merged:
            raise RefusalError("It is a merged model.", "Serve it as a model of its own.")

        (check,) = checks_on(facts, [dataclasses.replace(engine, source="given")])
        reasons = [finding for finding in report_of(check).findings if finding.severity == "error" or finding.unchecked]
        if reasons:
            detail = " ".join(f"{finding.rule}: {finding.message}" for finding in reasons)
            raise RefusalError(detail, reasons[0].remedy)
        if not is_own_base(facts):
            detail = f"It was trained on {check.config.base_model_name_or_path}, and this server runs {base}."
            raise RefusalError(detail, "Use a server for that model.")

        copies = Copies(make_cache_folder() / COPIES_FOLDER, versioned_name(name, check), check)
        copy = copies.without_history()
        return ServedAdapter(check, name, str(copy))

    def _locate(self, name: str) -> Location:
        if isinstance(self._root, Bucket):
            return locate_last(str(self._root / name), or_checkpoint=True)

        folder = self._root / name
        self._check_inside_root(folder)
        location = locate_last(folder, or_checkpoint=True)
        self._check_inside_root(location.folder)
        return location

    def _check_inside_root(self, folder: Path) -> None:
        if not Path(os.path.realpath(folder)).is_relative_to(str(self._root)):
            raise RefusalError(f"{folder} is a link that leads out of {self._root}.", "Copy the adapter there.")
