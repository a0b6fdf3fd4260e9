"""What did a real server do with the adapter?"""

from servable_lora.artifacts.evidence import Outcome
from servable_lora.rules import Check, Problem, Problems, Remedy, RuleGroup, Topic

rules = RuleGroup("Smoke tests", Topic.MEASUREMENTS, needs_config=False)

RUN_SMOKE_TEST = "Run `servable-lora verify --smoke engine` to compare the served model with the trained one."


def _found(check: Check, outcome: Outcome) -> Problems:
    """Yield the smoke test's problem, if the test had this outcome on the target."""
    result = check.evidence.smoke
    if result and result.outcome == outcome and check.smoke_ran_on_this_release:
        yield Problem(result.detail, Remedy(result.remedy), result.tensors)


@rules.rule("error")
def smoke_rejected(check: Check) -> Problems:
    """A real server rejected the adapter."""
    yield from _found(check, "rejected")


@rules.rule("error")
def smoke_unused(check: Check) -> Problems:
    """The server's LoRA loader accepted the adapter, but left some modules unused or gave them another scale."""
    yield from _found(check, "unused")


@rules.rule("error")
def smoke_no_effect(check: Check) -> Problems:
    """A real server loaded the adapter, and then answered as the base model does."""
    yield from _found(check, "no-effect")


@rules.rule("error")
def smoke_parity(check: Check) -> Problems:
    """The adapter changes the server's log-probabilities, but not as it changes the trained model's."""
    yield from _found(check, "differs")


@rules.rule("error")
def smoke_other_base(check: Check) -> Problems:
    """Without any adapter, the server already differs from the base model of training by more than rounding."""
    yield from _found(check, "other-base")


@rules.rule("error", server_setting=True)
def smoke_other_prompt(check: Check) -> Problems:
    """A real server turns a conversation into other token ids than training did."""
    yield from _found(check, "other-prompt")


@rules.rule("unchecked")
def smoke_not_run(check: Check) -> Problems:
    """The smoke test has no result. The cause is the environment or the server, and not the adapter."""
    result = check.evidence.smoke
    if result is None:
        return

    if result.outcome == "not-run":
        message = f"The smoke test did not run, and the adapter is not the cause. {result.detail}"
        yield Problem(message, Remedy(result.remedy))
    elif result.outcome != "passed" and not check.smoke_ran_on_this_release:
        yield Problem(
            f"The smoke test failed, but it ran on version {result.version_of(check.engine.key)} and not on "
            f"{check.engine}. {result.detail}",
            Remedy(f"Run it with {check.engine}."),
        )


@rules.rule("warning")
def smoke_incomplete(check: Check) -> Problems:
    """The smoke test passed, but shows less than was asked for.

    It ran only the loader, ran another version, or could not compare log-probabilities.
    """
    result = check.evidence.smoke
    if result is None or result.outcome != "passed":
        return

    if not check.smoke_ran_on_this_release:
        yield Problem(
            f"The smoke test passed, but it ran on version {result.version_of(check.engine.key)} and not on "
            f"{check.engine}.",
            Remedy(f"Run it with {check.engine}."),
        )
    elif result.detail:
        yield Problem(result.detail, Remedy(result.remedy))
