"""Checking the set-up before the first step, with the rules that will check its checkpoints."""

import dataclasses
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.findings import Conversion, Finding
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.errors import RefusalError
from servable_lora.repair import names, stack
from servable_lora.rules import Check, prompt_rules, run_rules
from servable_lora.rules.check import RuleResult
from servable_lora.rules.tensor_rules import rank_mismatch
from servable_lora.storage import atomic
from servable_lora.training.log import format_findings
from servable_lora.training.run_info import Framework
from servable_lora.training.run_record import RunRecord

_ALWAYS_SUCCEED = (
    Conversion.PLAIN_LORA,
    Conversion.FOLD_SCALES,
    Conversion.VALUE_HEAD,
    Conversion.EXPERT_LAYOUT,
    Conversion.FILL_EXPERTS,
    Conversion.FILL_PROJECTIONS,
    Conversion.LIST_TARGETS,
)


class PreflightResult(NamedTuple):
    message: str
    fatal: bool
    findings: tuple[Finding, ...] = ()


def without_lora(framework: Framework) -> PreflightResult:
    message = f"The model has no LoRA adapter, so this run will not save one. {framework.add_lora}"
    return PreflightResult(message, fatal=True)


def check_setup(record: RunRecord, framework: Framework, *, merges: bool) -> PreflightResult | None:
    """Return the problems that keep this set-up from giving a servable adapter, or with `merges` a merged model."""
    checks = _planned_checks(record)
    if not all(check.tensors for check in checks):
        return without_lora(framework)
    merges = merges and record.base is not None and not record.base.quantization

    findings = []
    for check in checks:
        for result in _after_conversion(check):
            if not _is_solved_by_merge(result, merges) and result.finding() not in findings:
                findings.append(result.finding())
    if not findings:
        return None

    engines = " and ".join(dict.fromkeys(str(check.engine) for check in checks))
    errors = [finding for finding in findings if finding.severity == "error"]
    hopeless = next((check for check in checks if _never_servable(check, merges)), None)
    if hopeless:
        headline = f"{hopeless.engine.name} cannot serve the adapter that this set-up trains."
        findings = errors
    elif errors:
        headline = f"As they will be saved, this run's checkpoints will not be servable on {engines}."
    else:
        headline = f"About serving this run's checkpoints on {engines}:"

    message = headline + format_findings(findings)
    for field, name in framework.setting_names.items():
        if any(getattr(check.config, field) for check in checks):
            message += f"\n  In your config, {field} is set by {name}."
    return PreflightResult(message, fatal=hopeless is not None, findings=tuple(findings))


def findings_of_run(record: RunRecord) -> list[Finding]:
    """Return what the comparisons with the real rows and the real forward pass have found so far."""
    wanted = {rule.name for rule in (*run_rules.rules, prompt_rules.prompt_flag, prompt_rules.untrained_stop_token)}
    findings = []
    for check in _planned_checks(record):
        findings += [result.finding() for result in check.judgement.results if result.rule.name in wanted]
    return list(dict.fromkeys(findings))


def _planned_checks(record: RunRecord) -> list[Check]:
    """Return a check for each trained adapter on each engine."""
    checks = []
    with tempfile.TemporaryDirectory() as folder:
        for file, content in record.prompt.files.items():
            atomic.write(Path(folder, file), content)
        for name in record.inits:
            if name not in record.frozen_adapters:
                planned = record.checks_of(record.planned(Path(folder), name))
                checks += _after_stacking(planned, record)
    return checks


def _after_stacking(checks: list[Check], record: RunRecord) -> list[Check]:
    if not record.earlier:
        return checks
    try:
        checks = stack.confirm(checks, record.earlier)
    except RefusalError as error:
        return [check.with_refusal(error.with_traceback(None)) for check in checks]

    config = checks[0].config
    rank = config.max_rank + sum(earlier.check.config.max_rank for earlier in record.earlier)
    adapter = dataclasses.replace(checks[0].facts.adapter, config=msgspec.structs.replace(config, r=rank))
    return [_with_adapter(check, adapter) for check in checks]


def _after_conversion(check: Check) -> list[RuleResult]:
    """Return the problems that will be left after the callback's conversions."""
    config = check.config
    if config.variants:
        results = check.judgement.results
        return [result for result in results if result.problem.remedy.fix.conversion != Conversion.TOKEN_LORA]

    moved = names.moves(check)
    tensors = dict(check.tensors)
    for pair in check.adapter.pairs:
        if pair.module in moved:
            new_keys = keys.lora_keys(moved[pair.module], pair.embedding)
            for old, new in zip(pair.keys, new_keys, strict=True):
                tensors[new] = tensors.pop(old)
    if changes_base(check.facts.init):
        ranks = {key: 2 * rank for key, rank in (config.rank_pattern or {}).items()}
        config = msgspec.structs.replace(config, r=2 * config.r, rank_pattern=ranks)

    converted = _with_adapter(check, dataclasses.replace(check.adapter, config=config, tensors=tensors))
    remaining = []
    for result in converted.judgement.results:
        if result.problem.remedy.fix.conversion in _ALWAYS_SUCCEED:
            continue
        if result.rule is rank_mismatch:  # only the config has been given the final rank
            continue
        remaining.append(result)
    return remaining


def _with_adapter(check: Check, adapter: Adapter) -> Check:
    return check.with_facts(dataclasses.replace(check.facts, adapter=adapter))


def _is_solved_by_merge(result: RuleResult, merges: bool) -> bool:
    return merges and result.problem.remedy.fix.merge


def _never_servable(check: Check, merges: bool) -> bool:
    """Whether the set-up fails on the engine version that the user gave, or else on every known version.

    The installed version is not relied on, because the engine on a training host may not be the one that serves.
    """
    engine = check.engine
    if engine.source == "given":
        versions = [engine.version]
    else:
        versions = list(engine.releases.known)

    for version in versions:
        results = check.with_engine(engine.in_version(version)).judgement.results
        if not any(result.rule.stops_preflight and not _is_solved_by_merge(result, merges) for result in results):
            return False
    return True
