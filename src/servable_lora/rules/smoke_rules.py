"""What did a real server do with the adapter, and what does an export hold? The rules are in the stages' order."""

from servable_lora.artifacts.evidence import Outcome
from servable_lora.artifacts.stages import StageName
from servable_lora.rules import Check, Problem, Problems, Remedy, RuleGroup, Topic

rules = RuleGroup("Smoke tests and comparisons", Topic.MEASUREMENTS, needs_config=False)

RUN_SMOKE_TEST = "Run `servable-lora verify --smoke engine` to compare the served model with the trained one."


def _found(check: Check, outcome: Outcome) -> Problems:
    """Yield the smoke test's problem, if the test had this outcome on the target."""
    result = check.evidence.smoke
    if result and result.outcome == outcome and check.smoke_ran_on_this_release:
        yield Problem(result.detail, Remedy(result.remedy), result.tensors)


def _found_in(check: Check, names: tuple[StageName, ...], outcome: Outcome) -> Problems:
    """Yield the difference in each of these stages. A result that 0.1.0 recorded has only an outcome."""
    result = check.evidence.smoke
    if result is None or not result.stages:
        yield from _found(check, outcome)
        return
    for stage in result.stages:
        if stage.name in names and stage.result == "differs" and check.smoke_ran_on_this_release:
            yield Problem(stage.detail, Remedy(stage.remedy))


@rules.rule("error", server_setting=True)
def smoke_other_prompt(check: Check) -> Problems:
    """The stages `text` and `tokens`: the server or the export makes another prompt of a conversation than training."""
    yield from _found_in(check, ("text", "tokens"), "other-prompt")


@rules.rule("error")
def smoke_other_base(check: Check) -> Problems:
    """The stage `base`: even without the adapter, the model differs from training's by more than rounding."""
    yield from _found_in(check, ("base",), "other-base")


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
    """The stage `adapter`: the server answers as the base model does, or the export has the base model's weights."""
    yield from _found(check, "no-effect")


@rules.rule("error", unless=["smoke-rejected", "smoke-no-effect"])
def smoke_parity(check: Check) -> Problems:
    """The stage `adapter`: the fine-tune changes the model in another way than in training, or by more or less."""
    yield from _found_in(check, ("adapter",), "differs")


@rules.rule("error", server_setting=True)
def smoke_other_sampling(check: Check) -> Problems:
    """The stage `sampling`: a request without settings gets others than the trained model's generation config has."""
    yield from _found_in(check, ("sampling",), "other-sampling")


@rules.rule("error", server_setting=True)
def smoke_other_stop(check: Check) -> Problems:
    """The stage `stop`: an answer goes on after the token with which training ended it."""
    yield from _found_in(check, ("stop",), "other-stop")


@rules.rule("unchecked")
def smoke_not_run(check: Check) -> Problems:
    """The smoke test or `compare` has no result, because of the environment or the server and not of the adapter."""
    result = check.evidence.smoke
    if result is None:
        return

    if result.outcome == "not-run" and result.level == "compare":
        yield Problem(result.detail, Remedy(result.remedy))
    elif result.outcome == "not-run":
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
