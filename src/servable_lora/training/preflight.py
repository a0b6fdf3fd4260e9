"""Checking the set-up before the first step, with the rules that will check its checkpoints."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.findings import Conversion, Finding
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.engines.protocol import Check
from servable_lora.repair import names
from servable_lora.rules.judging import RuleResult, judge
from servable_lora.rules.tensor_rules import rank_mismatch
from servable_lora.training.log import format_findings
from servable_lora.training.run_info import Framework
from servable_lora.training.run_record import RunRecord
from servable_lora.workflows.base_values import with_base_values

_ALWAYS_SUCCEED = (Conversion.PLAIN_LORA, Conversion.FOLD_SCALES, Conversion.EXPERT_LAYOUT, Conversion.FILL_EXPERTS)


class PreflightResult(NamedTuple):
    message: str
    fatal: bool
    findings: tuple[Finding, ...] = ()


def without_lora(framework: Framework) -> PreflightResult:
    return PreflightResult(f"The model has no LoRA adapter, so this run will not save one. {framework.add_lora}", True)


def check_setup(record: RunRecord, framework: Framework) -> PreflightResult | None:
    """What stands between this set-up and a servable adapter, if anything does."""
    checks = [with_base_values(record.planned(name)) for name in record.inits if name not in record.frozen_adapters]
    if not all(check.tensors for check in checks):
        return without_lora(framework)
    findings = list(dict.fromkeys(result.finding() for check in checks for result in _after_conversion(check)))
    if not findings:
        return None
    if fatal := any(map(_never_servable, checks)):
        headline = f"{record.engine.name} cannot serve the adapter that this set-up trains."
        findings = [finding for finding in findings if finding.severity == "error"]
    elif any(finding.severity == "error" for finding in findings):
        headline = f"As they will be saved, this run's checkpoints will not be servable on {record.engine}."
    else:
        headline = f"About serving this run's checkpoints on {record.engine}:"
    settings = "".join(
        f"\n  In your config, {field} is set by {name}."
        for field, name in framework.setting_names.items()
        if any(getattr(check.config, field) for check in checks)
    )
    return PreflightResult(headline + format_findings(findings) + settings, fatal, tuple(findings))


def _after_conversion(check: Check) -> Sequence[RuleResult]:
    """The problems that will be left after the callback's conversions."""
    if check.config.variants:
        return judge(check)
    moved, tensors, config = names.moves(check), dict(check.tensors), check.config
    for pair in (pair for pair in check.adapter.pairs if pair.module in moved):
        tensors |= zip(keys.lora_keys(moved[pair.module], pair.embedding), map(tensors.pop, pair.keys), strict=True)
    if doubles := changes_base(check.init):
        ranks = {key: 2 * rank for key, rank in (config.rank_pattern or {}).items()}
        config = msgspec.structs.replace(config, r=2 * config.r, rank_pattern=ranks)
    return [
        result
        for result in judge(check.updated(adapter=dataclasses.replace(check.adapter, config=config, tensors=tensors)))
        if result.problem.remedy.fix.conversion not in _ALWAYS_SUCCEED
        and not (doubles and result.rule is rank_mismatch)
    ]


def _never_servable(check: Check) -> bool:
    """The engine on a training host may not be the one that serves, so only a version that was given is relied on."""
    engines = [check.target] if check.target.source == "given" else check.target.recorded_versions()
    return all(any(result.rule.stops_preflight for result in judge(check.updated(target=each))) for each in engines)
