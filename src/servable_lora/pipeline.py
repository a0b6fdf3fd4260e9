"""From an adapter that has been read to its report, its serve command and its manifest."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from servable_lora.manifest import Manifest, TargetRecord
from servable_lora.model.prompt import SERVING_FOLDER
from servable_lora.report import AdapterReport, Serve
from servable_lora.rules import Case, evidence_of, judge, verdict_of
from servable_lora.target.command import Module, module_name, serve_command
from servable_lora.target.flags import without
from servable_lora.target.server import version_of


class Subject(NamedTuple):
    """An adapter that has been read."""

    case: Case
    folder: Path
    step: int | None = None

    def having(self, **changes: Any) -> "Subject":
        return self._replace(case=dataclasses.replace(self.case, **changes))

    def module(self, path: str | None = None) -> Module:
        """Its entry in a serve command, which reaches it as `path`."""
        assert self.case.base is not None
        folder = self.folder.resolve()
        in_hub_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
        name = folder.parent.parent.name.rpartition("--")[2] if in_hub_cache else folder.name
        name = folder.parent.parent.name if folder.parts[-2:] == (SERVING_FOLDER, "default") else name
        # vLLM reads the folder again after evicting the adapter, and by then a link such as `latest` may have moved.
        whole = folder if self.folder.is_symlink() else self.folder.absolute()
        return Module(module_name(name, self.case.base), path or str(whole), self.case.needs.fused_experts)


def assess(subject: Subject) -> AdapterReport:
    case = subject.case
    findings = tuple(judge(case))
    verdict = verdict_of(findings)
    serve = command(subject) if verdict == "servable" else None
    version = str(case.target.version)
    return AdapterReport(
        str(subject.folder),
        verdict,
        version,
        evidence_of(case),
        findings,
        serve,
        subject.step,
        case.smoke,
        case.repairs,
    )


def command(subject: Subject, path: str | None = None) -> Serve:
    """The command for a servable adapter, which it reaches as `path`."""
    case = subject.case
    if case.is_merged:
        given = case.target.flags.argv if case.target.flags else ()
        own = without(given, ("--revision", *(word for word in given if word.startswith("--") and "lora" in word)))
        return Serve(("vllm", "serve", path or str(subject.folder.absolute()), *own))
    module = subject.module(path)
    assert case.base is not None
    flags = case.target.flags.argv if case.target.flags else case.needs.flags(module.path)
    return Serve(tuple(serve_command(case.base, flags, [module])))


def manifest_of(
    subject: Subject, report: AdapterReport, adapter_path: str = ".", libraries: dict[str, str] | None = None
) -> Manifest:
    case = subject.case
    return Manifest(
        schema_version=1,
        verdict=report.verdict,
        evidence=report.evidence,
        findings=report.findings,
        adapter_path=adapter_path,
        files=case.adapter.files,
        target=TargetRecord(report.target, case.target.source, case.target.flags.argv if case.target.flags else None),
        serve=report.serve and command(subject, adapter_path),
        repairs=case.repairs,
        training=case.training,
        lora=case.adapter.config,
        prompt=case.prompt,
        smoke=case.smoke,
        probe=case.probe,
        libraries=libraries or {"servable-lora": version_of("servable-lora")},
        base=case.base,
    )
