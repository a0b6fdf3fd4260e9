"""The smoke tests of one training run, on a rank that writes files."""

import contextlib
import dataclasses
import os
import queue
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from servable_lora import atomic
from servable_lora.model.evidence import SmokeResult
from servable_lora.pipeline import Subject
from servable_lora.smoke.options import Smoke
from servable_lora.smoke.tester import Tester
from servable_lora.training.job import Job
from servable_lora.training.log import contained, logger

SCRATCH = "_servable_smoke"  # in the output folder, which a server can see. Trainer uploads no name that starts so.


class SmokeRuns:
    """A result belongs to the files' content, so the final save reuses that of a checkpoint with the same weights."""

    def __init__(self, job: Job, smoke: Smoke, on_early_result: Callable[[Subject], None]) -> None:
        # The other ranks wait for this one at their next collective, and give up after `ddp_timeout`.
        limit = min(smoke.timeout, job.args.ddp_timeout / 3) if job.args.world_size > 1 else smoke.timeout
        self._smoke, self._on_early_result = dataclasses.replace(smoke, timeout=limit), on_early_result
        self._scratch = Path(job.args.output_dir).absolute() / SCRATCH
        self._tester = Tester(self._smoke, scratch=self._scratch, fall_back=True)
        self._results: dict[object, SmokeResult] = {}
        self._waiting: queue.SimpleQueue[tuple[Subject, Path] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def saved(self, subject: Subject) -> None:
        """With `at="save"`, test the checkpoint in the background, from a copy that rotation cannot delete."""
        if self._smoke.at != "save":
            return
        copy = self._scratch / atomic.temporary_name()
        for name in subject.case.adapter.files:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(subject.folder / name, copy / name)
            except OSError:
                shutil.copyfile(subject.folder / name, copy / name)
        self._waiting.put((subject, copy))
        if self._worker is None:
            self._tester.only_idle_gpus = True
            self._worker = threading.Thread(target=self._work, args=[threading.get_ident()], daemon=True)
            self._worker.start()

    def test(self, subjects: list[Subject]) -> list[Subject]:
        """Once training has ended: the subjects with their results. Only what is new, or fell short, is run."""
        try:
            if self._worker:
                self._waiting.put(None)
                self._worker.join()
                self._worker = None
                self._results = {key: result for key, result in self._results.items() if self._is_whole(result)}
            self._tester.only_idle_gpus = False
            if new := list({_key(each): each for each in subjects if _key(each) not in self._results}.values()):
                logger.info("Smoke test (%s) of %s", self._smoke.kind, ", ".join(each.folder.name for each in new))
                self._run(new)
        finally:
            self._close()
        return [subject.having(smoke=self._results.get(_key(subject))) for subject in subjects]

    def _is_whole(self, result: SmokeResult) -> bool:
        return result.outcome != "not-run" and result.level == self._smoke.kind

    def _run(self, subjects: list[Subject]) -> list[Subject]:
        tested = self._tester.test(subjects)
        self._results |= {_key(each): each.case.smoke for each in tested if each.case.smoke}
        return tested

    def _work(self, training_thread: int) -> None:
        while _is_training(training_thread):
            try:
                if (item := self._waiting.get(timeout=1)) is None:
                    return
            except queue.Empty:
                continue
            subject, copy = item
            with contained(f"smoke-test {subject.folder}"):
                (tested,) = self._run([subject._replace(folder=copy)])
                self._on_early_result(subject.having(smoke=tested.case.smoke))
            if not self._tester.holds_files:
                shutil.rmtree(copy, ignore_errors=True)
        self._close()  # an exception has ended training, and no event tells a callback of that

    def _close(self) -> None:
        self._tester.close()
        with contextlib.suppress(queue.Empty):
            while item := self._waiting.get_nowait():
                shutil.rmtree(item[1], ignore_errors=True)
        with contextlib.suppress(OSError):
            self._scratch.rmdir()


def _key(subject: Subject) -> object:
    return frozenset(subject.case.adapter.files.items())


def _is_training(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    return frame is not None and any(each.f_code.co_name == "train" for each, _ in traceback.walk_stack(frame))
