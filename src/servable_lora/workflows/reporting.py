"""From a check to its report, its serve command with a request, and its manifest."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts.findings import verdict_of
from servable_lora.artifacts.folder_names import may_be_rotated, name_by_folder
from servable_lora.artifacts.manifest import EngineRecord, Manifest, engine_fields
from servable_lora.artifacts.report import AdapterReport, Report, Request, Serve
from servable_lora.artifacts.versions import installed_version
from servable_lora.engines import registry
from servable_lora.engines.launcher import ServedAdapter
from servable_lora.formats.chat_templates import ANSWER, PLAIN, QUESTION
from servable_lora.rules import Check, EngineModel
from servable_lora.storage.free_names import NumberedNames
from servable_lora.storage.object_storage import url_of
from servable_lora.workflows.required_evidence import what_was_compared

CHAT_ROUTE = "/v1/chat/completions"
_TEXT = "Hello"
_AS_CHAT = [{"role": "user", "content": _TEXT}]


def reports_of(checks: Sequence[Check]) -> tuple[AdapterReport, ...]:
    return tuple(map(report_of, checks))


def report_of(check: Check, *, convert: bool = True, merge: bool = True) -> AdapterReport:
    """Judge the check. `convert` and `merge` say which forms of `fix` the remedies may mention."""
    if check.task.kind in ("classify", "embed"):
        merge = False
    findings = tuple(result.finding(convert=convert, merge=merge) for result in check.judgement.results)
    verdict = verdict_of(findings)
    smoke = check.evidence.smoke
    serve = None
    request = None
    if verdict == "servable":
        serve = serve_command(check)
        request = example_request(as_served(check))
    return AdapterReport(
        path=url_of(check.folder) or str(check.folder),
        verdict=verdict,
        target=str(check.engine.version),
        evidence=check.evidence_level,
        findings=findings,
        serve=serve,
        request=request,
        step=check.facts.step,
        smoke=smoke,
        repairs=check.facts.repairs,
        engine=check.engine.key,
        checks=what_was_compared(check),
        stages=smoke.stages if smoke else (),
        kept=smoke.kept.share if smoke and smoke.kept else None,
    )


def serve_command(check: Check, path: str | None = None, *, for_copy: bool = False) -> Serve:
    """Return the command that serves the adapter.

    A manifest gives the `path` from its own folder, and gets a command that works on any machine.
    """
    served = as_served(check, path=path)
    if not (for_copy or check.facts.is_merged) and may_be_rotated(check.folder, check.facts.training):
        return Serve(tuple(_from_a_copy(served)))

    launcher = registry.launcher_for(check.engine)
    argv = launcher.serve_command([served], portable=path is not None)
    return Serve(tuple(argv))


def _from_a_copy(served: ServedAdapter) -> list[str]:
    """Return a `servable-lora serve` command, which gives the server a copy of the checkpoint.

    A server ends when it cannot read an adapter's folder again.
    """
    check = served.check
    engine = check.engine
    argv = ["servable-lora", "serve", f"{served.name}={served.path}"]
    if check.facts.recorded_base:
        trained_on: str | None = check.facts.recorded_base.id
    else:
        trained_on = check.config.base_model_name_or_path

    if check.base and check.base.id != trained_on:
        argv += ["--base", check.base.id]
    if engine.source == "given" or engine.key != registry.DEFAULT_KEY:
        argv += [f"--{engine.key}", str(engine.version)]
    if engine.args:
        argv += ["--", *engine.args]
    return argv


def as_served(
    check: Check, name: str | None = None, path: str | None = None, naming: Callable[[Path], str] = name_by_folder
) -> ServedAdapter:
    """Give the adapter a path for the server, and a name that the server does not have for another model."""
    folder = check.folder.resolve()
    if not path:
        # A server reads the folder again after evicting the adapter, and a link such as `latest` may have moved.
        is_link = check.folder.is_symlink() and not check.facts.is_merged
        if is_link:
            path = str(folder)
        else:
            path = str(check.folder.absolute())
    if name:
        return ServedAdapter(check, name, path)

    stem = naming(folder)
    if check.base and stem == check.base.id:
        stem += "-lora"
    taken = {}
    if check.engine.flags:
        taken = dict(check.engine.flags.served_names)
    name = NumberedNames(stem).free_name(lambda candidate: taken.get(candidate, path) != path)
    return ServedAdapter(check, name, path)


def manifest_of(
    checks: Sequence[Check],
    reports: Sequence[AdapterReport],
    adapter_path: str = ".",
    libraries: dict[str, str] | None = None,
    *,
    for_copy: bool = False,
) -> Manifest:
    """Return the manifest for an adapter's checks, one for each engine.

    With `for_copy`, it is for a copy of the adapter that checkpoint rotation cannot delete.
    """
    records = {}
    for check, report in zip(checks, reports, strict=True):
        record = _record_of(check.engine)._replace(verdict=report.verdict, smoke=check.evidence.smoke)
        if report.serve:
            record = record._replace(serve=serve_command(check, adapter_path, for_copy=for_copy))
        records[check.engine.key] = record

    facts = checks[0].facts
    return Manifest(
        schema_version=1,
        verdict=Report(tuple(reports)).verdict,
        evidence=reports[0].evidence,
        findings=tuple(finding for report in reports for finding in report.findings),
        adapter_path=adapter_path,
        files=facts.adapter.files,
        repairs=facts.repairs,
        training=facts.training,
        lora=facts.adapter.config,
        prompt=facts.prompt,
        pooling=facts.pooling,
        probe=facts.probe,
        libraries=libraries or {"servable-lora": installed_version("servable-lora")},
        base=facts.base,
        base_weights=facts.base_weights,
        fingerprint=facts.fingerprint,
        **engine_fields(records, _record_of(registry.newest(registry.DEFAULT_KEY))),
    )


def _record_of(engine: EngineModel) -> EngineRecord:
    return EngineRecord(str(engine.version), engine.source, engine.args, engine.is_cpu_build)


def example_request(served: ServedAdapter) -> Request:
    check = served.check
    record = check.facts.prompt
    body: dict[str, Any] = {"model": _model(served)}
    if check.task.kind == "embed":
        if check.needs_messages:
            body["messages"] = _AS_CHAT
        else:
            body["input"] = _TEXT
        return Request("/v1/embeddings", body)

    if check.task.kind == "classify":
        if record and record.in_data.get(PLAIN[0]):
            body["messages"] = [QUESTION, ANSWER]
        else:
            body["input"] = _TEXT
        if check.facts.training is None and not check.task.raw_scores:  # nothing shows whether a softmax would be right
            body["use_activation"] = False
        return Request("/classify", body)

    had_conversations = not (check.facts.is_plain_text or check.facts.has_whole_prompts)
    if had_conversations and _has_chat_template(check):
        return Request(CHAT_ROUTE, body | {"messages": _AS_CHAT})
    return Request("/v1/completions", body | {"prompt": _TEXT})


def _model(served: ServedAdapter) -> str:
    """Return what a request must give as its `model` in order to get this adapter."""
    check = served.check
    if check.facts.is_merged or check.base is None:
        return served.path

    launcher = registry.launcher_for(check.engine)
    argv = check.engine.args or launcher.required_flags([check])
    base_name = check.base.id
    if "--served-model-name" in argv[:-1]:
        base_name = argv[argv.index("--served-model-name") + 1]
    return launcher.request_model(base_name, served.name)


def _has_chat_template(check: Check) -> bool:
    options = check.engine.prompt_options
    if options and options.chat_template:
        return True
    if check.facts.prompt:
        return any(check.facts.prompt.token_ids)
    saved = check.adapter.tokenizer
    if saved and saved.templates:
        return True
    return check.base is not None and check.base.chat_templates != ()
