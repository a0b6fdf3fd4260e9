"""When the smoke tests of a run happen. Only the ranks that write files run any."""

import contextlib
import dataclasses
import os
import queue
import shlex
import shutil
import sys
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path

from servable_lora.artifacts.evidence import SmokeResult
from servable_lora.engines.protocol import Check
from servable_lora.errors import NotRunError
from servable_lora.smoke.settings import Smoke
from servable_lora.smoke.tester import SmokeTester
from servable_lora.storage import atomic
from servable_lora.training.log import log_failure, logger
from servable_lora.training.run_info import RunInfo
from servable_lora.training.saving import exports, manifests
from servable_lora.training.saving.history import SaveHistory

SCRATCH = "_servable_smoke"  # in the output folder, which a server can see. Trainer uploads no name that starts with _


class SmokeScheduler:
    """A result belongs to the files' content, so the final save reuses that of a checkpoint with the same weights."""

    def __init__(self, info: RunInfo, smoke: Smoke, history: SaveHistory) -> None:
        # The other ranks wait for this one at their next collective, and give up after `ddp_timeout`.
        limit = min(smoke.timeout, info.args.ddp_timeout / 3) if info.args.world_size > 1 else smoke.timeout
        self.settings, self._history = dataclasses.replace(smoke, timeout=limit), history
        self._scratch = Path(info.args.output_dir).absolute() / SCRATCH
        self._tester = SmokeTester(self.settings, scratch=self._scratch, fall_back=True)
        self._results: dict[object, SmokeResult] = {}
        self._waiting: queue.SimpleQueue[tuple[Check, Path] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self.training_has_ended = False

    def warn_if_unable(self) -> None:
        try:
            self._tester.version()
        except NotRunError as error:
            logger.warning("The smoke test will not run unless this changes. %s %s", error.detail, error.remedy)

    def test_in_background(self, checks: Iterable[Check]) -> None:
        """With `at="save"`, test a checkpoint from a copy that checkpoint rotation cannot delete."""
        for check in checks if self.settings.at == "save" else ():
            copy = self._scratch / atomic.temporary_name()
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
        self.training_has_ended = True
        kept = [each for each in self._history.kept if each.place]
        tested = self.test_now([each.check.updated(folder=each.place) for each in kept])
        self._history.kept = []
        for old, result in zip(kept, tested, strict=True):
            with atomic.keeping_times([old.check.folder, *old.parents]):
                new = manifests.write(
                    old.name, old.check.updated(smoke=result.smoke), old.parents, old.manifest.libraries
                )
            self._history.kept.append(new._replace(export=old.export))
            self._history.add_smoke_result(new.check, while_training=False)
        exports.update(self._history.kept)

    def test_now(self, checks: list[Check]) -> list[Check]:
        """The adapters with their results. Only what has no complete result yet is run."""
        with log_failure("run the smoke test"), contextlib.closing(self):
            if self._worker:
                self._waiting.put(None)
                self._worker.join()
                self._worker = None
                self._results = {
                    key: result
                    for key, result in self._results.items()
                    if result.outcome != "not-run" and result.level == self.settings.kind
                }
            self._tester.only_idle_gpus = False
            if new := list({_key(each): each for each in checks if _key(each) not in self._results}.values()):
                logger.info("Smoke test (%s) of %s", self.settings.kind, ", ".join(each.folder.name for each in new))
                if later := [str(c.folder) for c in self._run(new) if c.smoke and c.smoke.level != self.settings.kind]:
                    python = ["--vllm-python", str(self.settings.python)] if self.settings.python else []
                    command = ["servable-lora", "verify", *later, "--smoke", "engine", *python]
                    logger.warning("No GPU had room for a server. When one is free, run: %s", shlex.join(command))
        return [check.updated(smoke=self._results.get(_key(check))) for check in checks]

    def _run(self, checks: list[Check]) -> list[Check]:
        tested = self._tester.test(checks)
        self._results |= {_key(each): each.smoke for each in tested if each.smoke}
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
                self._history.add_smoke_result(check.updated(smoke=tested.smoke), while_training=True)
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


def _key(check: Check) -> object:
    return frozenset(check.adapter.files.items())


def _is_training(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    return frame is not None and any(each.f_code.co_name == "train" for each, _ in traceback.walk_stack(frame))
