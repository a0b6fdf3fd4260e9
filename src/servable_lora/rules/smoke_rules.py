"""What did a real server do with the adapter?"""

from packaging.version import InvalidVersion, Version

from servable_lora.artifacts import keys
from servable_lora.artifacts.evidence import Evidence, Outcome
from servable_lora.rules import CheckInput, Problem, Problems, Remedy, RuleGroup, Target
from servable_lora.rules.conventions import key_of

rules = RuleGroup("Smoke tests", needs_config=False)

RUN_SMOKE_TEST = "Run `servable-lora verify --smoke engine` to compare the served model with the trained one."


def evidence_of(check: CheckInput[Target]) -> Evidence:
    if check.smoke and _is_for_target(check):
        return check.smoke.evidence
    return "static"


def parity_covers_adapter(check: CheckInput[Target]) -> bool:
    """Whether a smoke test has shown parity for the whole adapter.

    Parity is measured on text, so it says nothing about LoRA on a vision or audio encoder.
    """
    if check.smoke is None or check.smoke.outcome != "passed" or evidence_of(check) != "parity":
        return False

    adapter = check.adapter
    return not any(keys.is_tower(pair.module) and pair.keys not in adapter.zero_pairs for pair in adapter.pairs)


def _is_for_target(check: CheckInput[Target]) -> bool:
    """Whether the smoke test ran on the engine and the version that the adapter is checked for."""
    parts = 3 if check.smoke and check.smoke.sglang else 2  # SGLang's features come with the third number
    tested_version = getattr(check.smoke, key_of(check.target), None) or ""
    try:
        return Version(tested_version).release[:parts] == check.target.version.release[:parts]
    except InvalidVersion:
        return False


def _found(check: CheckInput[Target], outcome: Outcome) -> Problems:
    """Yield the smoke test's problem, if the test had this outcome on the target."""
    result = check.smoke
    if result and result.outcome == outcome and _is_for_target(check):
        yield Problem(result.detail, Remedy(result.remedy), result.tensors)


@rules.rule("error")
def smoke_rejected(check: CheckInput[Target]) -> Problems:
    """A real server rejected the adapter."""
    yield from _found(check, "rejected")


@rules.rule("error")
def smoke_unused(check: CheckInput[Target]) -> Problems:
    """The server's LoRA loader accepted the adapter, but left some modules unused or gave them another scale."""
    yield from _found(check, "unused")


@rules.rule("error")
def smoke_no_effect(check: CheckInput[Target]) -> Problems:
    """A real server loaded the adapter, and then answered as the base model does."""
    yield from _found(check, "no-effect")


@rules.rule("error")
def smoke_parity(check: CheckInput[Target]) -> Problems:
    """The adapter changes the server's log-probabilities, but not as it changes the trained model's."""
    yield from _found(check, "differs")


@rules.rule("error")
def smoke_other_base(check: CheckInput[Target]) -> Problems:
    """Without any adapter, the server already differs from the base model of training by more than rounding."""
    yield from _found(check, "other-base")


@rules.rule("error", server_setting=True)
def smoke_other_prompt(check: CheckInput[Target]) -> Problems:
    """A real server turns a conversation into other token ids than training did."""
    yield from _found(check, "other-prompt")


@rules.rule("unchecked")
def smoke_not_run(check: CheckInput[Target]) -> Problems:
    """The smoke test has no result. The cause is the environment or the server, and not the adapter."""
    result = check.smoke
    if result is None:
        return

    if result.outcome == "not-run":
        message = f"The smoke test did not run, and the adapter is not the cause. {result.detail}"
        yield Problem(message, Remedy(result.remedy))
    elif result.outcome != "passed" and not _is_for_target(check):
        yield Problem(
            f"The smoke test failed, but it ran on version {result.vllm or result.sglang} and not on {check.target}. "
            f"{result.detail}",
            Remedy(f"Run it with {check.target}."),
        )


@rules.rule("warning")
def smoke_incomplete(check: CheckInput[Target]) -> Problems:
    """The smoke test passed, but shows less than was asked for.

    It ran only the loader, ran another version, or could not compare log-probabilities.
    """
    result = check.smoke
    if result is None or result.outcome != "passed":
        return

    if not _is_for_target(check):
        yield Problem(
            f"The smoke test passed, but it ran on version {result.vllm or result.sglang} and not on {check.target}.",
            Remedy(f"Run it with {check.target}."),
        )
    elif result.detail:
        yield Problem(result.detail, Remedy(result.remedy))
