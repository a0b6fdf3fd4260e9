"""From an adapter that has been read to its report, its serve command and its manifest."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from servable_lora.artifacts.findings import verdict_of
from servable_lora.artifacts.folder_names import may_be_rotated, name_by_folder
from servable_lora.artifacts.manifest import Manifest, SglangRecord, TargetRecord
from servable_lora.artifacts.report import AdapterReport, Checks, OnServer, Report, Serve
from servable_lora.artifacts.versions import installed_version
from servable_lora.engines.choice import DEFAULT_ENGINE
from servable_lora.engines.protocol import Check, ServedAdapter
from servable_lora.rules import live_rules
from servable_lora.rules.conventions import key_of
from servable_lora.rules.judging import judge
from servable_lora.rules.smoke_rules import evidence_of
from servable_lora.storage.object_storage import url_of
from servable_lora.workflows.example_request import example_request


def reports_of(check: Check, **fixes_to_mention: bool) -> tuple[AdapterReport, ...]:
    """One for each engine."""
    return tuple(_report(each, **fixes_to_mention) for each in check.on_each())


def report_of(check: Check) -> AdapterReport:
    """For the first engine."""
    return _report(check.on_each()[0])


def _report(check: Check, **fixes_to_mention: bool) -> AdapterReport:
    if check.task.kind in ("classify", "embed"):
        fixes_to_mention["merge"] = False
    findings = tuple(result.finding(**fixes_to_mention) for result in judge(check))
    verdict = verdict_of(findings)
    is_servable = verdict == "servable"
    return AdapterReport(
        path=url_of(check.folder) or str(check.folder),
        verdict=verdict,
        target=str(check.target.version),
        evidence=evidence_of(check),
        findings=findings,
        serve=serve_command(check) if is_servable else None,
        request=example_request(as_served(check)) if is_servable else None,
        step=check.step,
        smoke=check.smoke,
        repairs=check.repairs,
        engine=key_of(check.target),
        checks=_checks(check),
    )


def observed_only(check: Check, place: OnServer) -> AdapterReport:
    """For a server or an adapter of which there are no files to check."""
    findings = tuple(each.finding() for each in judge(check) if each.rule in live_rules.rules)
    version = str(check.target.version) if check.target.source == "smoke" else "unknown"
    path, engine = place.path or place.url, key_of(check.target)
    return AdapterReport(path, verdict_of(findings), version, "static", findings, None, engine=engine, server=place)


def _checks(check: Check) -> Checks:
    is_read = bool(check.adapter.config and check.adapter.tensors)
    saved, base = check.adapter.tokenizer, check.base
    has_prompts = (check.prompt and check.prompt.base_template_agrees is not None) or (
        saved and not saved.error and base and base.chat_templates is not None and not base.tokenizer_error
    )
    made: dict[str, object] = {"file hashes": check.recorded_files is not None or check.training or check.repairs}
    if not check.is_merged:
        made |= {
            "tensors": is_read,
            "base layers": is_read and check.layers.layout,
            "base weights": check.base_weights,
            "base config": base and check.recorded_base and check.recorded_base.settings,
            "prompt": (check.smoke and check.smoke.same_prompts)
            or (base and has_prompts and not check.prompts.unchecked),
        }
        if check.prompt and check.prompt.unmatched and not check.prompt.in_data:  # an earlier release read no data
            made["prompt"] = False
    if check.target.args is not None:
        made["server flags"] = is_read or check.is_merged
    made["served output"] = evidence_of(check) == "parity"
    return Checks(*(tuple(name for name, done in made.items() if bool(done) == wanted) for wanted in (True, False)))


def serve_command(check: Check, path: str | None = None, *, for_copy: bool = False) -> Serve:
    """A manifest gives the `path` from its own folder, and gets a command that works on any machine."""
    served = as_served(check, path=path)
    if not (for_copy or check.is_merged) and may_be_rotated(check.folder, check.training):
        return Serve(tuple(_from_a_copy(served)))
    return Serve(tuple(check.target.serve_command([served], portable=path is not None)))


def _from_a_copy(served: ServedAdapter) -> list[str]:
    """A server ends when it cannot read an adapter's folder again. Our own `serve` gives it a copy of a checkpoint."""
    check, engine = served.check, served.check.target
    argv = ["servable-lora", "serve", f"{served.name}={served.path}"]
    trained_on = check.recorded_base.id if check.recorded_base else check.config.base_model_name_or_path
    if check.base and check.base.id != trained_on:
        argv += ["--base", check.base.id]
    if engine.source == "given" or engine.name != DEFAULT_ENGINE.name:
        argv += [f"--{key_of(engine)}", str(engine.version)]
    if engine.args:
        argv += ["--", *engine.args]
    return argv


def as_served(
    check: Check, name: str | None = None, path: str | None = None, naming: Callable[[Path], str] = name_by_folder
) -> ServedAdapter:
    folder = check.folder.resolve()
    default = naming(folder)
    default += "-lora" * (check.base is not None and default == check.base.id)
    # A server reads the folder again after evicting the adapter, and by then a link such as `latest` may have moved.
    absolute = folder if check.folder.is_symlink() and not check.is_merged else check.folder.absolute()
    path, taken = path or str(absolute), check.target.served_names
    names = itertools.chain([default], (f"{default}-{number}" for number in itertools.count(2)))
    return ServedAdapter(check, name or next(each for each in names if taken.get(each, path) == path), path)


def manifest_of(
    check: Check,
    reports: Sequence[AdapterReport],
    adapter_path: str = ".",
    libraries: dict[str, str] | None = None,
    *,
    for_copy: bool = False,
) -> Manifest:
    """With `for_copy`, it is for a copy of the adapter that checkpoint rotation cannot delete."""
    views = {key_of(each.target): each for each in check.on_each()}
    commands = {
        row.engine: row.serve and serve_command(views[row.engine], adapter_path, for_copy=for_copy) for row in reports
    }
    vllm, sglang = views["vllm"].target if "vllm" in views else DEFAULT_ENGINE, None
    if own := views.get("sglang"):
        target, verdict = own.target, reports[-1].verdict
        sglang = SglangRecord(str(target.version), target.source, target.args, verdict, commands["sglang"], own.smoke)
    return Manifest(
        schema_version=1,
        verdict=Report(tuple(reports)).verdict,
        evidence=reports[0].evidence,
        findings=tuple(finding for row in reports for finding in row.findings),
        adapter_path=adapter_path,
        files=check.adapter.files,
        target=TargetRecord(str(vllm.version), vllm.source, vllm.args, vllm.is_cpu_build),
        serve=commands[reports[0].engine],
        repairs=check.repairs,
        training=check.training,
        lora=check.adapter.config,
        prompt=check.prompt,
        pooling=check.pooling,
        smoke=check.smoke if "vllm" in views else None,
        probe=check.probe,
        libraries=libraries or {"servable-lora": installed_version("servable-lora")},
        base=check.base,
        base_weights=check.base_weights,
        fingerprint=check.fingerprint,
        sglang=sglang,
        only_sglang="vllm" not in views,
    )
