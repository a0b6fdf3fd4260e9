"""All six stages for a model on a server. The smoke test, `deploy`, `audit` and `compare` all come here."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import msgspec

from servable_lora.artifacts.evidence import Outcome, SmokeResult
from servable_lora.artifacts.stages import Stage, StageName, all_stages, first_difference
from servable_lora.comparison import kept, parity, predictions
from servable_lora.comparison.prompt_stages import compare_prompts
from servable_lora.comparison.setting_stages import compare_sampling, compare_stop
from servable_lora.comparison.trained import TrainedSide
from servable_lora.engines.compared_model import ServedModel
from servable_lora.errors import HttpError, NotRunError, ReadError

Report = Callable[[int, int], None]
"""It is told how many texts have been compared, and of how many."""

_OUTCOMES: dict[StageName, Outcome] = {
    "text": "other-prompt",
    "tokens": "other-prompt",
    "base": "other-base",
    "adapter": "differs",
    "sampling": "other-sampling",
    "stop": "other-stop",
}
UNTESTED = SmokeResult("not-run")


def compare_with_server(
    trained: TrainedSide,
    base_model: ServedModel,
    model: Callable[[], AbstractContextManager[ServedModel]] | None,
    tested: SmokeResult = UNTESTED,
    report: Report | None = None,
) -> SmokeResult:
    """Return the result with all its stages.

    Args:
        trained: The other side.
        base_model: It is asked about all that is the same for every adapter of the server.
        model: Gives the model itself, which may have to be loaded. None if it must not be asked.
        tested: The result of the parity test, which only an engine that has the adapter apart from its base allows.
        report: For progress.
    """
    stages = {stage.name: stage for stage in _stages_of_parity(tested, trained)}
    result = msgspec.structs.replace(tested, kept=tested.parity.kept if tested.parity else None)
    try:
        for stage in compare_prompts(trained, base_model):
            stages[stage.name] = _with_needed_flags(stage, trained)
        stages["sampling"] = compare_sampling(trained, base_model)
        stages["stop"] = compare_stop(trained, base_model)

        if model and trained.reference.is_thorough and trained.check.task.kind == "generate":
            with model() as served:
                measured = predictions.compare_predictions(trained, served, report or _ignore)
                result = _with_predictions(result, measured, stages)
                result = msgspec.structs.replace(result, answers=predictions.answers_side_by_side(trained, served))
    except (HttpError, NotRunError, ReadError) as error:
        failure = _as_failure(error)
        if first_difference(stages.values()) is None:
            raise failure from None
        return concluded(result, all_stages(stages.values(), failure.detail))

    result = concluded(result, all_stages(stages.values(), tested.detail))
    return _with_unscored_chats(result, trained)


def _ignore(done: int, total: int) -> None:
    pass


def concluded(result: SmokeResult, stages: tuple[Stage, ...]) -> SmokeResult:
    """Give the result its stages, and the outcome that follows from them."""
    by_name = {stage.name: stage for stage in stages}
    has_same_prompts = by_name["text"].result == by_name["tokens"].result == "same"
    result = msgspec.structs.replace(result, stages=stages, same_prompts=has_same_prompts)
    if result.outcome not in ("passed", "not-run"):  # a fault of the adapter matters more than one of the server
        return result

    adapter = by_name["adapter"]
    first = first_difference([by_name["base"], adapter]) or first_difference(stages)
    if first:
        outcome = _OUTCOMES[first.name]
        if first is adapter and result.kept and kept.is_missing(result.kept):
            outcome = "no-effect"
        return msgspec.structs.replace(result, outcome=outcome, detail=first.detail, remedy=first.remedy)

    if result.outcome == "not-run" and adapter.result == "same":
        return msgspec.structs.replace(result, outcome="passed", detail="", remedy="")
    if result.outcome == "not-run":
        return msgspec.structs.replace(result, detail=adapter.detail, remedy=adapter.remedy)
    return result


def _stages_of_parity(tested: SmokeResult, trained: TrainedSide) -> Iterable[Stage]:
    measured = tested.parity
    probe = trained.reference.probe
    if tested.outcome == "other-base":
        yield Stage("base", "differs", tested.detail, tested.remedy)
        yield Stage("adapter", "not-compared", "The base model differs.")
        return

    gap = measured.floor / parity.unit(probe) if measured and probe else 0
    if 0 < gap <= parity.HALF_FLOOR:
        yield Stage("base", "same", f"Its output differs by {gap:.2g}.")
    elif gap:
        yield Stage("base", "not-compared", f"It is quantized, and its output differs by {gap:.2g}.")
    else:
        yield Stage("base", "not-compared", "Its output is not known for both sides.")

    if tested.outcome == "passed" and tested.evidence == "parity" and measured:
        figures = measured.kept.in_words() if measured.kept else measured.in_words()
        yield Stage("adapter", "same", f"In the output for a fixed text, {figures}.")
    elif tested.outcome in ("passed", "not-run"):
        yield Stage("adapter", "not-compared", tested.detail, tested.remedy)
    else:
        yield Stage("adapter", "differs", tested.detail, tested.remedy)


def _with_predictions(
    result: SmokeResult, measured: predictions.Measured, stages: dict[StageName, Stage]
) -> SmokeResult:
    """Add the numbers. They decide a stage that parity has left open, and the user's chats can also overrule it."""
    result = msgspec.structs.replace(result, agreement=measured.agreement, rounding=measured.rounding)
    if stages["base"].result == "not-compared":
        stages["base"] = measured.base

    earlier = stages["adapter"]
    is_open = earlier.result == "not-compared"
    is_overruled = earlier.result == "same" and measured.adapter.result == "differs"
    if not (is_open or is_overruled):
        return msgspec.structs.replace(result, kept=result.kept or measured.kept)

    stages["adapter"] = measured.adapter
    result = msgspec.structs.replace(result, kept=measured.kept)
    if measured.adapter.result == "not-compared":
        return result
    if result.outcome == "passed":
        result = msgspec.structs.replace(result, detail="", remedy="")
    return msgspec.structs.replace(result, evidence="parity")


def _with_needed_flags(stage: Stage, trained: TrainedSide) -> Stage:
    """For an adapter on an engine, the remedy is the printed command, if that has a flag for the prompt."""
    check = trained.check
    needs = [check.engine.command_line.own_name(need.flag) for need in check.prompt_needs]
    if stage.result != "differs" or not needs or check.engine.source != "smoke":
        return stage
    remedy = f"Start the server with the {' and '.join(needs)} that `servable-lora verify` prints."
    return msgspec.structs.replace(stage, remedy=remedy)


def _with_unscored_chats(result: SmokeResult, trained: TrainedSide) -> SmokeResult:
    reason = trained.reference.why_unscored
    if not reason or result.outcome != "passed" or result.detail:
        return result
    detail = f"The prompts of your chats were compared, but not the answers: {reason}."
    return msgspec.structs.replace(result, detail=detail, remedy="Run this where PEFT can run the base model.")


def _as_failure(error: HttpError | NotRunError | ReadError) -> NotRunError:
    if isinstance(error, NotRunError):
        return error
    if isinstance(error, HttpError):
        return NotRunError(f"The server answered {error.status} ({error}).", "See its log.")
    return NotRunError(f"The prompts of training could not be made: {error}.", "Check the chat template.")
