"""Joining a run's saves to their probes and smoke tests."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from servable_lora import atomic
from servable_lora.model.evidence import Probe
from servable_lora.pipeline import Subject
from servable_lora.smoke.children import NotRunError
from servable_lora.smoke.options import Smoke
from servable_lora.smoke.tester import Tester
from servable_lora.training.job import Job
from servable_lora.training.log import contained, logger
from servable_lora.training.outcomes import Kept, Outcomes
from servable_lora.training.probes import Probes
from servable_lora.training.ranks import from_every_rank
from servable_lora.training.run import Run
from servable_lora.training.shards import StateDict
from servable_lora.training.smoke_runs import SmokeRuns


class Trials:
    """Every rank must call `begin`, `record` and `end`. The rest is for the ranks that write files."""

    def __init__(
        self,
        job: Job,
        outermost: Any,
        smoke: Smoke,
        outcomes: Outcomes,
        weights: Callable[[], StateDict | None],
        *,
        sharded: bool,
    ) -> None:
        self._job, self._smoke, self._outcomes, self._weights = job, smoke, outcomes, weights
        self._probes = Probes(job, outermost, sharded=sharded)
        self._runs = SmokeRuns(job, smoke, outcomes.hear)
        self._probe: Probe | None = None
        self._ended = False
        self._final: object = None

    def begin(self) -> None:
        self._probes.begin()
        if self._job.writes:
            with contained("check that the smoke test can run"):
                try:
                    Tester(self._smoke).version()
                except NotRunError as error:
                    logger.warning("As things stand, the smoke test will not run. %s %s", error.detail, error.remedy)

    def record(self) -> None:
        self._probe = self._probes.record()

    def saved(self, subjects: dict[str, Subject], *, checkpoint: bool) -> dict[str, Subject]:
        """Give the subjects the probe, if it is theirs. After training, also test them."""
        current = checkpoint or (self._final is not None and self._final == self._fingerprint())
        if current and (name := self._probes.adapter) in subjects:
            subjects = {**subjects, name: subjects[name].having(probe=self._probe)}
        if self._ended:
            with contained("run the smoke test"):
                return dict(zip(subjects, self._runs.test(list(subjects.values())), strict=True))
        return subjects

    def submit(self, subjects: dict[str, Subject]) -> None:
        for subject in subjects.values():
            self._runs.saved(subject)

    def end(self, run: Callable[[], Run]) -> None:
        if self._smoke.kind == "engine" and self._job.args.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        from_every_rank(None)  # so that the engine finds every rank's memory released
        self._ended = True
        if self._job.writes:
            with contained("run the smoke test"):
                self._final = self._probe and self._fingerprint()
                self._test_checkpoints(run())

    def _test_checkpoints(self, run: Run) -> None:
        kept = [(each, place) for each in self._outcomes.kept if (place := each.place)]
        tested = self._runs.test([each.certified.subject._replace(folder=place) for each, place in kept])
        revised = []
        for ((old, export), _), result in zip(kept, tested, strict=True):
            with atomic.keeping_times([old.subject.folder, *old.above]):
                revised.append(
                    Kept(run.write(old.name, old.subject.having(smoke=result.case.smoke), old.above), export)
                )
        self._outcomes.revise(revised)

    def _fingerprint(self) -> object:
        weights = self._weights()
        return weights and [tensor.detach().double().square().sum().item() for tensor in weights.values()]
