"""When the smoke tests of a run happen. Only the ranks that write files run any."""

import contextlib
import functools
import queue
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.copying import link_to_new_folder
from servable_lora.artifacts.evidence import SmokeResult
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import NotRunError
from servable_lora.rules import Check
from servable_lora.smoke.settings import Smoke
from servable_lora.smoke.tester import OUT_OF_TIME, SmokeTester
from servable_lora.storage import temporary
from servable_lora.storage.deadlines import within
from servable_lora.text import as_argument, shell_command, some
from servable_lora.training.log import log_failure, logger
from servable_lora.training.run_info import RunInfo, RunSettings
from servable_lora.training.saving import manifests
from servable_lora.training.saving.exports import Exports
from servable_lora.training.saving.history import SaveHistory
from servable_lora.training.saving.manifests import SavedAdapter
from servable_lora.training.sharding.ranks import patience

_STOP_SECONDS = 30  # past the deadline, to unload an adapter and stop a server
SCRATCH = "_servable_smoke"  # in the output folder, which a server can see. Trainer uploads no name that starts with _


class SmokeScheduler:
    """Runs the smoke tests of a run, and keeps their results.

    A result belongs to the files' content, so the final save reuses that of a checkpoint with the same weights.
    """

    def __init__(self, info: RunInfo, smoke: Smoke, history: SaveHistory, exports: Exports | None) -> None:
        self.settings = smoke
        self._info = info
        self._history = history
        self._exports = exports
        self._checkpoints: list[SavedAdapter] = []
        self._busy = threading.Lock()
        self._scratch = info.settings.output_dir.absolute() / SCRATCH
        self._tester = SmokeTester(self.settings, scratch=self._scratch, fall_back=True)
        self._results: dict[object, list[SmokeResult | None]] = {}
        self._waiting: queue.SimpleQueue[tuple[SavedAdapter, Path] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def warn_if_unable(self, engines: EngineChoices) -> None:
        def ask_for_versions() -> None:
            for choice in engines.each:
                self._tester.version(choice.key)

        try:
            within(time_to_spare(self._info.settings), ask_for_versions)
        except NotRunError as error:
            logger.warning("The smoke test will not run unless this changes. %s %s", error.detail, error.remedy)

    def add_checkpoint(self, saved: Sequence[SavedAdapter]) -> None:
        """Keep the checkpoint for the tests at the end of training.

        With `at="save"`, test it now in the background, from a copy that checkpoint rotation cannot delete.
        """
        if self._checkpoints and not self._checkpoints[0].place:  # rotation deletes the oldest first
            self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.place]
        self._checkpoints += saved
        if self.settings.at != "save":
            return
        for adapter in saved:
            copy = self._scratch / temporary.temporary_name()
            link_to_new_folder(adapter.folder, adapter.manifest.files, copy)
            self._waiting.put((adapter, copy))
            if self._worker is None:
                self._tester.only_idle_gpus = True
                self._worker = threading.Thread(target=self._work, args=[threading.get_ident()], daemon=True)
                self._worker.start()

    def revise_checkpoint(self, saved: SavedAdapter) -> None:
        self._checkpoints = manifests.with_replaced(self._checkpoints, saved)

    def test_checkpoints(self) -> None:
        """Test the checkpoints that are left when training ends, and put the results into their manifests."""
        kept = []
        newest_first: list[list[Check]] = []  # in case time runs out
        for saved in self._checkpoints:
            place = saved.place
            if place:
                kept.append(saved)
                newest_first.insert(0, _in_folder(saved.checks, place))
        tested = self.test_now(newest_first, in_default_group=True)
        self._checkpoints = []

        revised = []
        for saved, checks in zip(kept, reversed(tested), strict=True):
            rewritten = manifests.rewrite(saved, _with_results(saved.checks, _results_of(checks)))
            revised.append(rewritten)
            self._history.add_smoke_results(rewritten.checks, while_training=False)
        if self._exports:
            self._exports.update(revised)

    def test_now(self, adapters: list[list[Check]], *, in_default_group: bool = False) -> list[list[Check]]:
        """Return the adapters with their results. Only those without a result are tested, for a limited time.

        `in_default_group` says that the other ranks wait in the default process group. Otherwise it may be any group.
        """
        for_start_and_tests = 2 * self.settings.timeout
        seconds = min(for_start_and_tests, time_to_spare(self._info.settings, in_default_group=in_default_group))
        self._tester.clock.deadline = time.monotonic() + seconds
        with log_failure("run the smoke test"):
            within(seconds + min(seconds, _STOP_SECONDS), functools.partial(self._finish, adapters))

        missing = None
        if self._busy.locked():
            missing = SmokeResult("not-run", OUT_OF_TIME.detail, OUT_OF_TIME.remedy, level=self.settings.kind)
        tested = []
        for checks in adapters:
            results = self._results.get(_content_of(checks), [missing for _ in checks])
            tested.append(_with_results(checks, results))
        return tested

    def close(self) -> None:
        self._tester.close()
        with contextlib.suppress(queue.Empty):
            while item := self._waiting.get_nowait():
                _, copy = item
                shutil.rmtree(copy, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._scratch.rmdir()

    def _finish(self, adapters: list[list[Check]]) -> None:
        with self._busy, contextlib.closing(self):
            self._stop_worker()
            self._tester.only_idle_gpus = False
            by_content = {_content_of(checks): checks for checks in adapters}
            untested = [checks for content, checks in by_content.items() if content not in self._results]
            if not untested:
                return
            names = [checks[0].folder.name for checks in untested]
            logger.info("Smoke test (%s) of %s", self.settings.kind, some(names))
            self._warn_if_only_loaded(self._run(untested))

    def _stop_worker(self) -> None:
        """Wait for the tests in the background, and forget the results that may be better now that training ended."""
        if self._worker is None:
            return
        self._waiting.put(None)
        self._worker.join()
        self._worker = None

        for content, results in list(self._results.items()):
            known = [result for result in results if result]
            if any(result.outcome == "not-run" or result.level != self.settings.kind for result in known):
                del self._results[content]

    def _warn_if_only_loaded(self, tested: list[list[Check]]) -> None:
        folders = []
        for first, *_ in tested:
            if first.evidence.smoke and first.evidence.smoke.level != self.settings.kind:
                folders.append(as_argument(first.folder))
        if not folders:
            return
        command = ["servable-lora", "verify", *folders, "--smoke", "engine"]
        if self.settings.python:
            engine = tested[0][0].engine
            command += [f"--{engine.key}-python", str(self.settings.python)]
        logger.warning("No GPU had room for a server. When one is free, run: %s", shell_command(command))

    def _run(self, adapters: list[list[Check]]) -> list[list[Check]]:
        tested = self._tester.test(adapters)
        for checks in tested:
            if any(_results_of(checks)):
                self._results[_content_of(checks)] = _results_of(checks)
        return tested

    def _work(self, training_thread: int) -> None:
        while _is_training(training_thread):
            try:
                item = self._waiting.get(timeout=1)
            except queue.Empty:
                continue
            if item is None:
                return
            saved, copy = item
            with log_failure(f"run the smoke test of {saved.folder}"):
                (tested,) = self._run([_in_folder(saved.checks, copy)])
                self._history.add_smoke_results(_with_results(saved.checks, _results_of(tested)), while_training=True)
            if not self._tester.holds_files:
                shutil.rmtree(copy, ignore_errors=True)
        self.close()  # an exception has ended training, and no event tells a callback of that


def time_to_spare(settings: RunSettings, *, in_default_group: bool = False) -> float:
    """Return for how many seconds this rank may keep the others waiting."""
    if settings.world_size == 1:
        return threading.TIMEOUT_MAX
    return min(settings.timeout, patience(settings.device, in_every_group=not in_default_group)) / 3


def _content_of(checks: Sequence[Check]) -> object:
    return frozenset(checks[0].adapter.files.items())


def _results_of(checks: Sequence[Check]) -> list[SmokeResult | None]:
    return [check.evidence.smoke for check in checks]


def _with_results(checks: Sequence[Check], results: Sequence[SmokeResult | None]) -> list[Check]:
    return [check.with_smoke(result) for check, result in zip(checks, results, strict=True)]


def _in_folder(checks: Sequence[Check], folder: Path) -> list[Check]:
    return [check.in_folder(folder) for check in checks]


def _is_training(thread: int) -> bool:
    """Whether the thread is still inside a call of `train`."""
    innermost = sys._current_frames().get(thread)
    if innermost is None:
        return False
    return any(frame.f_code.co_name == "train" for frame, _ in traceback.walk_stack(innermost))
