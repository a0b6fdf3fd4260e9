"""What did a real vLLM make of the adapter?"""

from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from servable_lora.model import keys
from servable_lora.model.evidence import Evidence, Outcome
from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem

rules = Family()

_SETTLED_BY_PARITY = (
    "unknown-architecture",
    "unknown-feature",
    "unknown-quantization",
    "unchecked-module",
    "unchecked-flag",
    "uncompared-embedding",
)


def evidence_of(case: Case) -> Evidence:
    return case.smoke.evidence if case.smoke and _is_for_target(case) else "static"


def settled(case: Case) -> tuple[str, ...]:
    """The open questions that parity answers. Its probe is text, so it says nothing about a tower."""
    passed = case.smoke and case.smoke.outcome == "passed" and evidence_of(case) == "parity"
    if not passed or any(keys.is_tower(pair.module) and not case.is_zero(pair) for pair in case.adapter.pairs):
        return ()
    return _SETTLED_BY_PARITY


def _is_for_target(case: Case) -> bool:
    try:
        return Version((case.smoke and case.smoke.vllm) or "").release[:2] == case.target.version.release[:2]
    except InvalidVersion:
        return False


def _found(case: Case, *outcomes: Outcome) -> Iterator[Problem]:
    if (result := case.smoke) and result.outcome in outcomes and _is_for_target(case):
        yield Problem(result.detail, result.remedy, result.tensors)


@rules.rule("error")
def smoke_rejected(case: Case) -> Iterator[Problem]:
    """A real vLLM refused the adapter."""
    yield from _found(case, "rejected")


@rules.rule("error")
def smoke_unused(case: Case) -> Iterator[Problem]:
    """vLLM's loader took the adapter, but left some of its modules unused or gave them another scale."""
    yield from _found(case, "unused")


@rules.rule("error")
def smoke_no_effect(case: Case) -> Iterator[Problem]:
    """A real vLLM loaded the adapter, and then answered as the base model does."""
    yield from _found(case, "no-effect")


@rules.rule("error")
def smoke_parity(case: Case) -> Iterator[Problem]:
    """The adapter changes vLLM's log-probabilities, but not as it changes the trained model's."""
    yield from _found(case, "differs")


@rules.rule("error")
def smoke_other_base(case: Case) -> Iterator[Problem]:
    """Without any adapter, the server already disagrees with the base that was trained on by more than rounding."""
    yield from _found(case, "other-base")


@rules.rule("unchecked")
def smoke_not_run(case: Case) -> Iterator[Problem]:
    """The smoke test could not judge the adapter. The fault is the environment's or the server's, not the adapter's."""
    if (result := case.smoke) is None:
        return
    if result.outcome == "not-run":
        yield Problem(f"The smoke test did not run, through no fault of the adapter. {result.detail}", result.remedy)
    elif result.outcome != "passed" and not _is_for_target(case):
        yield Problem(
            f"The smoke test failed, but on vLLM {result.vllm} and not on the target. {result.detail}",
            f"Run it with {case.target}.",
        )


@rules.rule("warning")
def smoke_incomplete(case: Case) -> Iterator[Problem]:
    """The smoke test passed, but shows less than was asked for: it fell back, ran another version, or lacked parity."""
    if (result := case.smoke) is None or result.outcome != "passed":
        return
    if not _is_for_target(case):
        yield Problem(f"The smoke test passed on vLLM {result.vllm}, not on the target.", f"Run it with {case.target}.")
    elif result.detail:
        yield Problem(result.detail, result.remedy)
