"""Do the rows that the model was trained on, and what it computed, match what the server will do?"""

from servable_lora.artifacts.run_comparisons import AnswerEnds, RowComparison
from servable_lora.rules import Check, Problem, Problems, Remedy, RuleGroup, Topic
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST

rules = RuleGroup("The training run", Topic.MEASUREMENTS, needs_config=False)


def _rows(check: Check) -> RowComparison:
    training = check.facts.training
    if training is None or training.rows is None:
        return RowComparison("not-compared")
    return training.rows


@rules.rule("error", unless=["no-chat-template", "other-tool-prompt", "partial-chat-template"], server_setting=True)
def other_row_prompt(check: Check) -> Problems:
    """The server builds other prompts than the training rows have, and no chat template was found that gives them.

    The callback tries other template variables, BOS tokens and default system prompts, and a template of the text that
    all rows share. Rows that come in several formats have no such text.
    """
    rows = _rows(check)
    if rows.result == "differs":
        yield Problem(
            f"{check.engine.name} would build another prompt than {rows.differing} of {rows.rows} sampled training "
            f"rows have. {rows.detail}",
            Remedy(
                "Build all rows with one format, best with the tokenizer's chat template, and start the loss where "
                "the prompt ends."
            ),
        )


@rules.rule("warning")
def mixed_prompts(check: Check) -> Problems:
    """The server builds the prompts of most training rows, but up to a quarter of the sampled rows have another."""
    rows = _rows(check)
    if rows.result == "same" and rows.differing:
        yield Problem(
            f"{rows.differing} of {rows.rows} sampled training rows have another prompt than the rest. {rows.detail}",
            Remedy("The server uses the format of the rest. Convert those rows to it."),
        )


@rules.rule("error", server_setting=True)
def endless_answer(check: Check) -> Problems:
    """Most sampled answers do not end in a token that is in the loss and at which the server stops.

    The model is then not trained to stop, and its answers can go on until the request's limit.
    """
    answers = _rows(check).answers
    faulty = answers.total - answers.stopping
    if faulty > answers.stopping:
        cause, remedy = _why_answers_do_not_end(answers)
        yield Problem(
            f"{faulty} of {answers.total} sampled answers do not teach the model to stop: {cause}.", Remedy(remedy)
        )


def _why_answers_do_not_end(answers: AnswerEnds) -> tuple[str, str]:
    commonest = max(answers.masked, answers.cut, answers.missing)
    if answers.masked == commonest:
        return (
            "the token that ends them is not in the loss",
            "Keep that token in the labels. A collator removes it if it is also the pad token, so pad with another.",
        )
    if answers.cut == commonest:
        return "the rows are cut before their end", "Raise max_length (in LLaMA-Factory, cutoff_len)."
    return (
        "they have no token at which the server stops",
        "End each answer with the tokenizer's EOS token, and do not use that token for padding.",
    )


@rules.rule("note")
def shared_system_prompt(check: Check) -> Problems:
    """All sampled rows have the same system prompt. It may be private, so it is not written into a chat template."""
    if _rows(check).shares_system_prompt:
        yield Problem(
            "All sampled training rows have the same system prompt or context, and the server does not add it.",
            Remedy("Send it with each request."),
        )


@rules.rule("unchecked", unless=["uncompared-prompt"])
def uncompared_rows(check: Check) -> Problems:
    """The callback tried to compare the server's prompts with the training rows, and could not."""
    training = check.facts.training
    if training is None:
        return
    for what, comparison in [("prompts", training.rows), ("image tokens", training.images)]:
        if comparison and comparison.result == "failed":
            yield Problem(
                f"The server's {what} were not compared with those of the training rows: {comparison.detail}.",
                Remedy("Decode one training row, and compare it with what the server's /tokenize route gives."),
            )


@rules.rule("error", server_setting=True)
def other_image_tokens(check: Check) -> Problems:
    """The server's processor makes more or fewer tokens of an image than training did.

    The model then sees images at another resolution than it was trained on.
    """
    images = check.facts.training.images if check.facts.training else None
    if images and images.result == "differs":
        yield Problem(
            f"{images.detail} No setting of the server's processor was found that gives training's number.",
            Remedy("Set the size of the images in the processor, and not in code of your own."),
        )


@rules.per_engine("note")
def image_settings() -> None:
    """Training gave the image processor other settings than the base model's files have, such as another size."""


@rules.rule(
    "error",
    unless=["changed-scale", "unsaved-weights", "other-base-weights"],
    server_setting=True,
)
def other_forward_pass(check: Check) -> Problems:
    """A model built from the base model's files and the saved adapter computes something else than the trained one.

    Something has changed the model in memory only: a hook, a patched method, a removed layer, changed weights or a
    second adapter. No server can know of it.
    """
    forward = check.facts.training.forward_pass if check.facts.training else None
    if forward is None or forward.result != "differs":
        return

    where = f"first in {forward.layer}" if forward.layer else "after the last layer"
    when = "already without the adapter" if forward.stage == "base" else "with the adapter"
    yield Problem(
        f"At step {forward.step}, the model in training computed something else than its files give, {where} and "
        f"{when}. That moves the log-probabilities by {forward.distance:.2g}, where rounding explains "
        f"{forward.rounding:.2g}.",
        Remedy(
            "Look there for a hook, a patch or a change of the model after it was loaded. Remove it, or save the "
            "changed model and train on that as the base model."
        ),
    )


@rules.rule("unchecked", unless=["non-finite", "empty-tensor"], settled_by_parity=True)
def uncompared_forward_pass(check: Check) -> Problems:
    """The callback tried to compare the trained model's output with that of its files, and could not."""
    forward = check.facts.training.forward_pass if check.facts.training else None
    if forward and forward.result == "failed":
        yield Problem(
            f"The trained model's output was not compared with that of its files: {forward.detail}.",
            Remedy(RUN_SMOKE_TEST),
        )
