"""Judging the set-up before the first step, by the rules that will judge its checkpoints."""

import dataclasses
from typing import NamedTuple

import msgspec

from servable_lora.base_weights import examine
from servable_lora.model import keys
from servable_lora.model.config import changes_base
from servable_lora.repair import experts, names
from servable_lora.repair.convert import CONVERTIBLE
from servable_lora.rules import RULES, Case, Finding, judge
from servable_lora.target.facts import KNOWN_VERSIONS
from servable_lora.training import live
from servable_lora.training.log import spelled_out
from servable_lora.training.run import Run


class Objection(NamedTuple):
    message: str
    fatal: bool
    findings: tuple[Finding, ...] = ()


ADD_LORA = (
    "Pass peft_config=LoraConfig(...) to the trainer or wrap the model with get_peft_model(), or remove the callback."
)
NO_LORA = Objection(
    f"The model has no LoRA adapter, so this run will give nothing that vLLM can serve as one. {ADD_LORA}", fatal=True
)


def objection(run: Run) -> Objection | None:
    """What stands between this set-up and a servable adapter, if anything does."""
    trained = [name for name in run.job.model.peft_config if name not in run.frozen]
    cases = [examine(run.case(live.planned_adapter(run.job.model, name), name), None) for name in trained]
    if not all(case.tensors for case in cases):
        return NO_LORA
    findings = list(dict.fromkeys(finding for case in cases for finding in _once_converted(case)))
    if not findings:
        return None
    if fatal := any(_never_servable(case) for case in cases):
        headline = "vLLM cannot serve the adapter that this set-up trains."
        findings = [finding for finding in findings if finding.severity == "error"]
    elif any(finding.severity == "error" for finding in findings):
        headline = f"As they will be saved, this run's checkpoints will not be servable on {run.target}."
    else:
        headline = f"About serving this run's checkpoints on {run.target}:"
    return Objection(headline + spelled_out(findings), fatal, tuple(findings))


def _once_converted(case: Case) -> list[Finding]:
    """The findings that will be left after the callback's conversions."""
    if case.config.variants:
        return judge(case)
    moved = names.moves(case)
    tensors = dict(case.tensors)
    for pair in (pair for pair in case.pairs if pair.module in moved):
        tensors |= zip(keys.factor_keys(moved[pair.module], pair.embedding), map(tensors.pop, pair.keys), strict=True)
    config, target = case.config, case.target
    answered = set(CONVERTIBLE)
    if changes_base(case.init):  # the rank doubles
        ranks = {key: 2 * rank for key, rank in (config.rank_pattern or {}).items()}
        config = msgspec.structs.replace(config, r=2 * config.r, rank_pattern=ranks)
        answered.add("rank-mismatch")
    if target.flags:  # the experts get the layout that the server takes
        target = dataclasses.replace(target, flags=dataclasses.replace(target.flags, mixed_experts=True))
    case = dataclasses.replace(
        case, target=target, adapter=dataclasses.replace(case.adapter, config=config, tensors=tensors)
    )
    if experts.is_swapped(case):
        answered.add("shape-mismatch")
    return [finding for finding in judge(case) if finding.rule not in answered]


def _never_servable(case: Case) -> bool:
    """The vLLM on a training host may not be the one that serves, so an inferred version alone is not held to."""
    target = case.target
    versions = [target.version] if target.source == "given" else KNOWN_VERSIONS
    cases = (dataclasses.replace(case, target=dataclasses.replace(target, version=version)) for version in versions)
    return all(any(map(_is_irreparable, judge(each))) for each in cases)


def _is_irreparable(finding: Finding) -> bool:
    return RULES[finding.rule].irreparable
