"""Deploying to the servers in `deploy_to`.

Each deployment is a `servable-lora deploy` process, so that it shares nothing with training.
"""

import os
import shlex
from functools import partial
from pathlib import Path

from servable_lora.artifacts.copying import copy_to_new_folder
from servable_lora.artifacts.deployment_history import HistoryEntry, write_entry
from servable_lora.artifacts.findings import Finding
from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.artifacts.report import Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import NotRunError
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.storage.paths import expanded
from servable_lora.storage.temporary import temporary_name
from servable_lora.text import shell_command
from servable_lora.training.arguments import Deployment
from servable_lora.training.background import Background
from servable_lora.training.log import format_findings, logger
from servable_lora.training.own_command import run_own_command
from servable_lora.training.run_info import RunInfo
from servable_lora.training.saving.manifests import SavedAdapter
from servable_lora.workflows import copies

_ANSWER_SECONDS = 10
_STEPS = 8  # on each server, with those that undo a failed deployment


class Deployer:
    def __init__(self, info: RunInfo, settings: Deployment, engines: EngineChoices) -> None:
        self._info = info
        self._settings = settings
        self._engines = engines
        self.follows_best = settings.at == "best" or (settings.at is None and info.settings.has_best_metric)
        output = info.settings.output_dir.resolve()
        self._name = settings.name or name_by_run(output)
        self._server_path = settings.server_path
        self._place = copies.usual_place(output, inside_run=bool(settings.server_path))
        if settings.copy_to:
            self._place = expanded(settings.copy_to).absolute()
        elif settings.server_path:
            from_output = os.path.relpath(self._place, output)
            self._server_path = os.path.normpath(Path(settings.server_path, from_output))
        self._background = Background()
        self._best_metric: float | None = None
        self._newest: Path | None = None
        self._resumed_after_best = False

    def begin(self) -> None:
        """Warn now about anything that would make a deployment fail hours later."""
        run = self._info.settings
        self._best_metric = self._info.progress.best_metric
        self._resumed_after_best = self._best_metric is not None
        if self.follows_best and not (run.has_best_metric and run.evaluates_and_saves):
            logger.warning(
                "deploy_to follows the best checkpoint, which needs metric_for_best_model, evaluations and saves. "
                "The final adapter will be deployed instead."
            )
        self._background.add("ask the servers in deploy_to for their version", self._warn_if_unreachable)

    def add_checkpoint(self, saved: SavedAdapter) -> None:
        """Deploy the checkpoint if it is the best so far."""
        progress = self._info.progress
        earlier_best = self._best_metric
        self._best_metric = progress.best_metric
        if not self.follows_best or progress.best_metric == earlier_best:
            return
        # transformers 4 does not record the best step under `save_strategy="best"`.
        if progress.best_global_step in (None, saved.report.step):
            self._start(saved)

    def add_final(self, saved: SavedAdapter) -> None:
        if self.wants_final:
            self._start(saved)

    def wait(self, seconds: float) -> None:
        seconds = min(seconds, self._settings.timeout)
        if not self._background.wait(seconds):
            logger.warning(
                "The deployment has not ended after %.3g s. See `servable-lora audit` for its result.", seconds
            )

    @property
    def wants_final(self) -> bool:
        """Whether the final adapter is to be deployed, as it also is if no checkpoint has been the best."""
        return self._newest is None and not (self.follows_best and self._resumed_after_best)

    def _start(self, saved: SavedAdapter) -> None:
        if saved.report.verdict == "unservable":
            logger.warning("%s is not deployed, because it is not servable.", saved.report.path)
            return
        folder = self._place / temporary_name()
        copy_to_new_folder(saved.folder, saved.manifest.files, folder, saved.manifest)
        write_entry(folder, HistoryEntry(copies.origin(saved.folder)))
        self._newest = folder
        self._background.add(f"deploy {saved.report.path}", partial(self._deploy, folder, saved.report.path))

    def _deploy(self, folder: Path, what: str) -> None:
        try:
            if folder == self._newest:  # or a better one is waiting
                self._log(self._run(folder), what)
        finally:
            copies.remove(folder)

    def _arguments(self, path: Path | str) -> list[str]:
        arguments = ["deploy", f"{self._name}={path}"]
        arguments += [f"--to={url}" for url in self._settings.urls]
        arguments.append(f"--copy-to={self._place}")
        if self._server_path:
            arguments.append(f"--server-path={self._server_path}")
        arguments += [f"{option}={shlex.join(words)}" for option, words in self._engines.given_flags().items()]
        return arguments

    def _run(self, folder: Path) -> Report:
        """Run `servable-lora deploy` in a process that outlives an interrupted trainer, so it never stops halfway."""
        timeout = self._settings.timeout
        seconds = _STEPS * len(self._settings.urls) * timeout + 60
        return run_own_command([*self._arguments(folder), f"--timeout={timeout}"], seconds, outlives_trainer=True)

    def _log(self, report: Report, what: str) -> None:
        all_findings: list[Finding] = []
        for row in report.adapters:
            all_findings += row.findings
        findings = format_findings(dict.fromkeys(all_findings))

        if report.verdict == "servable":
            places = [row.server for row in report.adapters if row.server]
            rollbacks = dict.fromkeys(place.rollback for place in places if place.rollback)
            way_back = "".join(f"\n  Go back with: {shell_command(argv)}" for argv in rollbacks)
            urls = ", ".join(self._settings.urls)
            logger.info("Deployed %s as %s on %s.%s%s", what, places[0].name, urls, findings, way_back)
            return

        failed = ", ".join(row.server.url for row in report.adapters if row.server and row.verdict != "servable")
        again = shell_command(["servable-lora", *self._arguments(what)])
        logger.error(
            "%s was not deployed as %s on %s.%s\n  Try again with: %s", what, self._name, failed, findings, again
        )

    def _warn_if_unreachable(self) -> None:
        for url in self._settings.urls:
            clock = Clock(min(_ANSWER_SECONDS, self._settings.timeout))
            session = ServerSession(url, self._engines, clock)
            try:
                with session.step():
                    session.connect()
            except NotRunError as error:
                logger.warning(
                    "Nothing can be deployed to %s unless this changes. %s %s", url, error.detail, error.remedy
                )
