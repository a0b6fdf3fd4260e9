"""`deploy_to`. Each deployment is a `servable-lora deploy` process, so that it shares nothing with training."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import msgspec

from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.artifacts.report import Report
from servable_lora.engines.choice import TargetOptions
from servable_lora.errors import NotRunError
from servable_lora.storage.paths import expanded
from servable_lora.storage.temporary import temporary_name
from servable_lora.text import shell_command
from servable_lora.training.arguments import Deployment
from servable_lora.training.background import Background
from servable_lora.training.log import format_findings, logger
from servable_lora.training.run_info import RunInfo
from servable_lora.training.saving.exports import copy_out_of_run
from servable_lora.training.saving.manifests import SavedAdapter
from servable_lora.workflows import copies
from servable_lora.workflows.live_server import LiveServer

_ANSWER_SECONDS = 10
_STEPS = 8  # on each server, with those that undo a failed deployment


class Deployer:
    def __init__(self, info: RunInfo, settings: Deployment, target: TargetOptions) -> None:
        self._info, self._settings, self._target = info, settings, target
        self.follows_best = (settings.at or ("best" if info.args.metric_for_best_model else "end")) == "best"
        output = Path(info.args.output_dir).resolve()
        self._name, self._server_path = settings.name or name_by_run(output), settings.server_path
        self._place = copies.usual_place(output, inside_run=bool(settings.server_path))
        if settings.copy_to:
            self._place = expanded(settings.copy_to).absolute()
        elif settings.server_path:
            self._server_path = os.path.normpath(Path(settings.server_path, os.path.relpath(self._place, output)))
        self._background = Background()
        self._best_metric: float | None = None
        self._newest: Path | None = None
        self._resumed_after_best = False

    def begin(self) -> None:
        """Say now what would keep a deployment from working hours later."""
        args, self._best_metric = self._info.args, self._info.state.best_metric
        self._resumed_after_best = self._best_metric is not None
        if self.follows_best and (not args.metric_for_best_model or "no" in (args.eval_strategy, args.save_strategy)):
            logger.warning(
                "deploy_to follows the best checkpoint, which needs metric_for_best_model, evaluations and saves. "
                "The final adapter will be deployed instead."
            )
        self._background.add("ask the servers in deploy_to for their version", self._warn_if_unreachable)

    def add_checkpoint(self, saved: SavedAdapter) -> None:
        """Before rotation can delete it. transformers 4 does not record the best step under `save_strategy="best"`."""
        state, earlier = self._info.state, self._best_metric
        self._best_metric = state.best_metric
        if self.follows_best and state.best_metric != earlier and state.best_global_step in (None, saved.report.step):
            self._start(saved)

    def add_final(self, saved: SavedAdapter) -> None:
        if self.wants_final:
            self._start(saved)

    def wait(self, seconds: float) -> None:
        if not self._background.wait(seconds := min(seconds, self._settings.timeout)):
            logger.warning(
                "The deployment has not ended after %.3g s. See `servable-lora audit` for its result.", seconds
            )

    @property
    def wants_final(self) -> bool:
        """Also if no checkpoint has been the best."""
        return self._newest is None and not (self.follows_best and self._resumed_after_best)

    def _start(self, saved: SavedAdapter) -> None:
        if saved.report.verdict == "unservable":
            logger.warning("%s is not deployed, because it is not servable.", saved.report.path)
            return
        folder = self._place / temporary_name()
        copy_out_of_run(saved, folder)
        self._newest = folder
        self._background.add(f"deploy {saved.report.path}", partial(self._deploy, folder, saved.report.path))

    def _deploy(self, folder: Path, what: str) -> None:
        try:
            if folder == self._newest:  # or a better one is waiting
                self._log(self._run(folder), what)
        finally:
            copies.remove(folder)

    def _arguments(self, path: object) -> list[str]:
        values = {"copy-to": self._place, "server-path": self._server_path}
        values |= {f"{each.key}-args": shlex.join(each.engine().args or ()) for each in self._target.asked}
        flags = [f"--{flag}={value}" for flag, value in values.items() if value]
        return ["deploy", f"{self._name}={path}", *(f"--to={url}" for url in self._settings.urls), *flags]

    def _run(self, folder: Path) -> Report:
        """The process outlives an interrupted trainer, so that it never stops halfway."""
        settings = self._settings
        command = [sys.executable, "-m", "servable_lora", *self._arguments(folder), f"--timeout={settings.timeout}"]
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            status = subprocess.run(
                [*command, "--json"],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                start_new_session=True,
                timeout=_STEPS * len(settings.urls) * settings.timeout + 60,
            ).returncode
            out.seek(0), errors.seek(0)
            if not (printed := out.read()):
                raise RuntimeError(errors.read().decode(errors="replace").strip()[-500:] or f"status {status}")
        return msgspec.convert(json.loads(printed), Report)

    def _log(self, report: Report, what: str) -> None:
        findings = format_findings(dict.fromkeys(f for each in report.adapters for f in each.findings))
        places = [each.server for each in report.adapters if each.server]
        if report.verdict == "servable":
            rollbacks = dict.fromkeys(place.rollback for place in places if place.rollback)
            back = "".join(f"\n  Go back with: {shell_command(argv)}" for argv in rollbacks)
            logger.info(
                "Deployed %s as %s on %s.%s%s", what, places[0].name, ", ".join(self._settings.urls), findings, back
            )
        else:
            failed = ", ".join(
                each.server.url for each in report.adapters if each.server and each.verdict != "servable"
            )
            again = shell_command(["servable-lora", *self._arguments(what)])
            logger.error(
                "%s was not deployed as %s on %s.%s\n  Try again with: %s", what, self._name, failed, findings, again
            )

    def _warn_if_unreachable(self) -> None:
        for url in self._settings.urls:
            server = LiveServer(url, self._target, min(_ANSWER_SECONDS, self._settings.timeout))
            try:
                with server.step():
                    server.connect()
            except NotRunError as error:
                logger.warning(
                    "Nothing can be deployed to %s unless this changes. %s %s", url, error.detail, error.remedy
                )
