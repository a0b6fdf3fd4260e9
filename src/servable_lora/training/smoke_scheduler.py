"""When the smoke tests of a run happen. Only the ranks that write files run any."""

import contextlib
import functools
import os
import queue
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.evidence import SmokeResult
from servable_lora.engines.choice import TargetOptions
from servable_lora.engines.protocol import Check
from servable_lora.errors import NotRunError
from servable_lora.smoke.settings import Smoke
from servable_lora.smoke.tester import OUT_OF_TIME, SmokeTester
from servable_lora.storage import temporary
from servable_lora.storage.deadlines import within
from servable_lora.text import as_argument, shell_command, some
from servable_lora.training.log import log_failure, logger
from servable_lora.training.run_info import RunInfo
from servable_lora.training.saving import manifests
from servable_lora.training.saving.exports import Exports
from servable_lora.training.saving.history import SaveHistory
from servable_lora.training.saving.manifests import SavedAdapter
from servable_lora.training.sharding.ranks import patience
from servable_lora.training.upstream import Arguments

_STOP_SECONDS = 30  # past the deadline, to unload an adapter and stop a server
SCRATCH = "_servable_smoke"  # in the output folder, which a server can see. Trainer uploads no name that starts with _


class SmokeScheduler:
    """A result belongs to the files' content, so the final save reuses that of a checkpoint with the same weights."""

    def __init__(self, info: RunInfo, smoke: Smoke, history: SaveHistory, exports: Exports | None) -> None:
        self.settings, self._info, self._history, self._exports = smoke, info, history, exports
        self._checkpoints: list[SavedAdapter] = []
        self._busy = threading.Lock()
        self._scratch = Path(info.args.output_dir).absolute() / SCRATCH
        self._tester = SmokeTester(self.settings, scratch=self._scratch, fall_back=True)
        self._results: dict[object, tuple[SmokeResult | None, ...]] = {}
        self._waiting: queue.SimpleQueue[tuple[Check, Path] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def warn_if_unable(self, target: TargetOptions) -> None:
        try:
            within(time_to_spare(self._info.args), lambda: [self._tester.version(each.key) for each in target.each])
        except NotRunError as error:
            logger.warning("The smoke test will not run unless this changes. %s %s", error.detail, error.remedy)

    def add_checkpoint(self, saved: Sequence[SavedAdapter]) -> None:
        """With `at="save"`, test it in the background, from a copy that checkpoint rotation cannot delete."""
        if self._checkpoints and not self._checkpoints[0].place:  # rotation deletes the oldest first
            self._checkpoints = [each for each in self._checkpoints if each.place]
        self._checkpoints += saved
        for check in [each.check for each in saved] if self.settings.at == "save" else ():
            copy = self._scratch / temporary.temporary_name()
            for name in check.adapter.files:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(check.folder / name, copy / name)
                except OSError:
                    shutil.copyfile(check.folder / name, copy / name)
            self._waiting.put((check, copy))
            if self._worker is None:
                self._tester.only_idle_gpus = True
                self._worker = threading.Thread(target=self._work, args=[threading.get_ident()], daemon=True)
                self._worker.start()

    def test_checkpoints(self) -> None:
        """When training ends: test the checkpoints that are left, and put the results into their manifests."""
        kept = [each for each in self._checkpoints if each.place]
        newest_first = [each.check.updated(folder=each.place) for each in reversed(kept)]  # in case time runs out
        tested = self.test_now(newest_first, in_default_group=True)
        self._checkpoints, revised = [], []
        for old, result in zip(kept, reversed(tested), strict=True):
            revised.append(new := manifests.rewrite(old, old.check.with_smokes(*result.smokes)))
            self._history.add_smoke_result(new.check, while_training=False)
        if self._exports:
            self._exports.update(revised)

    def test_now(self, checks: list[Check], *, in_default_group: bool = False) -> list[Check]:
        """The adapters with their results. Only what has no result yet is run, and only for so long.

        `in_default_group` says where the other ranks wait meanwhile. Otherwise it may be in any process group.
        """
        for_start_and_tests = 2 * self.settings.timeout
        seconds = min(for_start_and_tests, time_to_spare(self._info.args, in_default_group=in_default_group))
        self._tester.deadline = time.monotonic() + seconds
        with log_failure("run the smoke test"):
            within(seconds + min(seconds, _STOP_SECONDS), functools.partial(self._finish, checks))
        late = SmokeResult("not-run", OUT_OF_TIME.detail, OUT_OF_TIME.remedy, level=self.settings.kind)
        return [c.with_smokes(*self._results.get(_key(c), (late, late) if self._busy.locked() else ())) for c in checks]

    def _finish(self, checks: list[Check]) -> None:
        with self._busy, contextlib.closing(self):
            if self._worker:
                self._waiting.put(None)
                self._worker.join()
                self._worker = None
                self._results = {
                    key: results
                    for key, results in self._results.items()
                    if all(each.outcome != "not-run" and each.level == self.settings.kind for each in results if each)
                }
            self._tester.only_idle_gpus = False
            if new := list({_key(each): each for each in checks if _key(each) not in self._results}.values()):
                logger.info("Smoke test (%s) of %s", self.settings.kind, some([each.folder.name for each in new]))
                if later := [c.folder for c in self._run(new) if c.smoke and c.smoke.level != self.settings.kind]:
                    python = ["--vllm-python", str(self.settings.python)] if self.settings.python else []
                    command = ["servable-lora", "verify", *map(as_argument, later), "--smoke", "engine", *python]
                    logger.warning("No GPU had room for a server. When one is free, run: %s", shell_command(command))

    def _run(self, checks: list[Check]) -> list[Check]:
        tested = self._tester.test(checks)
        self._results |= {_key(each): each.smokes for each in tested if any(each.smokes)}
        return tested

    def _work(self, training_thread: int) -> None:
        while _is_training(training_thread):
            try:
                if (item := self._waiting.get(timeout=1)) is None:
                    return
            except queue.Empty:
                continue
            check, copy = item
            with log_failure(f"run the smoke test of {check.folder}"):
                (tested,) = self._run([check.updated(folder=copy)])
                self._history.add_smoke_result(check.with_smokes(*tested.smokes), while_training=True)
            if not self._tester.holds_files:
                shutil.rmtree(copy, ignore_errors=True)
        self.close()  # an exception has ended training, and no event tells a callback of that

    def close(self) -> None:
        self._tester.close()
        with contextlib.suppress(queue.Empty):
            while item := self._waiting.get_nowait():
                shutil.rmtree(item[1], ignore_errors=True)
        with contextlib.suppress(OSError):
            self._scratch.rmdir()


def time_to_spare(args: Arguments, *, in_default_group: bool = False) -> float:
    """For how long this rank may keep the others waiting."""
    if args.world_size == 1:
        return threading.TIMEOUT_MAX
    return min(args.ddp_timeout, patience(args.device, in_every_group=not in_default_group)) / 3


def _key(check: Check) -> object:
    return frozenset(check.adapter.files.items())


def _is_training(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    return frame is not None and any(each.f_code.co_name == "train" for each, _ in traceback.walk_stack(frame))
