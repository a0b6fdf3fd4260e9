"""Is there a chat template that renders the trained prompt, and can the model end an answer?"""

from pathlib import PurePosixPath

from servable_lora.artifacts.prompt_record import Prompt
from servable_lora.formats.chat_templates import CONVERSATIONS, PLAIN, WITH_TOOLS
from servable_lora.rules import Check, EngineModel, Problem, Problems, Remedy, RuleGroup, Topic
from servable_lora.text import some

rules = RuleGroup("The prompt", Topic.PROMPTS)


def _in_command(check: Check, flag: str) -> str:
    name = check.engine.command_line.own_name(flag)
    return f"The serve command includes {name}, which applies to every model on that server."


@rules.rule("note", unless=["new-vocabulary", "broken-chat-template"])
def prompt_flag(check: Check) -> Problems:
    """Training used another tokenizer, chat template or stop token than the base model has.

    The server ignores the tokenizer files in an adapter's folder, so the serve command points it to them: to those
    that the callback wrote to `servable/`, or without a manifest to those that were saved with the adapter.
    """
    if check.engine.prompt_options is not None:
        return

    for need in check.prompt_needs:
        if need.path:
            yield Problem(need.reason, Remedy(_in_command(check, need.flag)))


@rules.rule("error", unless=["new-vocabulary"], server_setting=True)
def tokenizer_drift(check: Check) -> Problems:
    """The saved tokenizer or chat template is not the base model's, and too little of it was saved to serve it.

    No manifest records what training used, so the saved files are assumed to show it.
    """
    if check.engine.prompt_options is not None:
        return

    for need in check.prompt_needs:
        if need.path is None:
            yield Problem(
                f"{need.reason} Its vocabulary was not saved, so {check.engine.name} cannot be given it.",
                Remedy("Save the whole tokenizer beside the adapter, with tokenizer.save_pretrained()."),
            )


@rules.rule("error")
def broken_chat_template(check: Check) -> Problems:
    """The chat template that the server would get is not valid Jinja, so every chat request fails."""
    if check.evidence.prompts.syntax_error:
        yield Problem(
            f"The chat template cannot be compiled ({check.evidence.prompts.syntax_error}), so {check.engine.name} "
            "fails on every chat request.",
            Remedy("Correct the template, or copy it again. If training used the base model's, remove this one."),
        )


@rules.rule(
    "error", unless=["new-vocabulary", "invalid-flag", "manifest-mismatch", "broken-chat-template"], server_setting=True
)
def missing_prompt_flag(check: Check) -> Problems:
    """The server renders another prompt than training did, or does not stop where training ended an answer.

    Its tokenizer, chat template and stop tokens are the base model's unless a flag says otherwise. It ignores those
    in an adapter's folder.
    """
    paths: dict[str, str] = {need.flag: need.path for need in check.prompt_needs if need.path}
    for flag, difference in check.evidence.prompts.differences:
        yield Problem(difference, Remedy(_flag_advice(check.engine, flag, paths)))


def _flag_advice(engine: EngineModel, flag: str, paths: dict[str, str]) -> str:
    """Say how to correct `flag` on the server. `paths` has the path in the adapter's folder for each needed flag."""
    own_name = engine.command_line.own_name(flag)
    chosen = flag if flag in paths else "--tokenizer"
    if chosen not in paths:
        return f"Give the server what training used, with {own_name}. If that was the base model's, leave the flag out."

    path = PurePosixPath("ADAPTER", paths[chosen])
    arguments = " ".join(engine.command_line.prompt_flag(chosen, str(path)))
    if not arguments:
        return f"Start the server with the {own_name} that `servable-lora verify` prints."
    return f"Start the server with {arguments}."


@rules.rule(
    "unchecked",
    unless=["missing-prompt-flag", "broken-chat-template", "unreadable-tokenizer", "invalid-flag", "manifest-mismatch"],
)
def unchecked_prompt(check: Check) -> Problems:
    """The server's prompts could not be compared with training's, most often because a file is on another machine."""
    if check.evidence.smoke and check.evidence.smoke.same_prompts:
        return

    for reason in check.evidence.prompts.unchecked:
        yield Problem(
            f"The server's prompts were not compared with training's: {reason}.",
            Remedy("Run the check where the server's files are, or compare on the server itself with --smoke URL."),
        )


@rules.rule("unchecked")
def unreadable_tokenizer(check: Check) -> Problems:
    """A tokenizer file of the adapter or the base model is damaged, too large, or a Git LFS pointer."""
    saved = None if check.facts.prompt else check.adapter.tokenizer  # a manifest's record takes its place
    errors = {}
    if saved:
        errors["adapter"] = saved.error
    if check.base:
        errors["base model"] = check.base.tokenizer_error

    for owner, error in errors.items():
        if error:
            yield Problem(
                f"The {owner}'s tokenizer could not be read, so the two were not compared: {error}.",
                Remedy("Copy or download the file again."),
            )


@rules.rule("error", unless=["new-vocabulary"], stops_preflight=True)
def untrained_stop_token(check: Check) -> Problems:
    """The base model has never learned the token that ends an answer, and the adapter does not train `lm_head`.

    This is the usual result of training a pretrained model, such as Llama 3 or Qwen2.5, with the chat template of its
    instruct version. Its answers go on until the request's limit.
    """
    if check.evidence.untrained_stop_token and not _trains_head(check):
        yield Problem(
            f"The base model has never learned {check.evidence.untrained_stop_token}: its weights for that token are "
            "zero, or nearly equal to those of unused tokens. It cannot end an answer.",
            Remedy(
                "Train on the instruct model, or with the base model's own EOS token. "
                "Or train lm_head too, and merge the result with `servable-lora fix --merge`."
            ),
        )


def _trains_head(check: Check) -> bool:
    """Whether the adapter trains `lm_head`, or tokens that are tied to it.

    Before the first step, only the config shows whole modules and single tokens.
    """
    names = [*check.tensors, *(check.config.modules_to_save or ())]
    if any("lm_head" in name for name in names):
        return True

    is_tied = bool(check.base and check.base.tied_embeddings)
    return is_tied and "trainable_token_indices" in check.config.variants


def _judged_record(check: Check) -> Prompt | None:
    """Return training's record, if the task has a chat template and the server's is one that we know.

    A template of the user's own is left to `unchecked-prompt` and to the smoke test.
    """
    if check.evidence.prompts.unchecked or not check.task.depends_on("--chat-template"):
        return None
    return check.facts.prompt


def _unmatched(check: Check, *, in_data: bool | None) -> list[str]:
    """Return the kinds of conversation for which the server's prompt is not training's.

    `in_data` selects those that the training data has (True), or those for which that is not known (None).
    """
    prompt = _judged_record(check)
    if prompt is None:
        return []
    return [name for name in prompt.unmatched if prompt.data_has(name) is in_data]


def _other_prompt(check: Check, what: str) -> Problem:
    assert check.facts.prompt is not None
    return Problem(
        f"No chat template was found that gives the tokens of {check.facts.prompt.template_in_words}{what}, so the "
        "server's prompt is not the one that was trained on.",
        Remedy(
            "Train with another template. Or write one, start a server with it as its --chat-template, and give those "
            "flags to `servable-lora verify --smoke URL`, which compares the server's prompts with training's."
        ),
    )


_OTHER_CAUSES = ("new-vocabulary", "missing-prompt-flag")


@rules.rule("error", unless=_OTHER_CAUSES, server_setting=True)
def no_chat_template(check: Check) -> Problems:
    """The base model's chat template gives other tokens than training used, and so does every other that was tried.

    The callback tries the trained template, and for LLaMA-Factory and ms-swift one that it derives from their code.
    """
    prompt = _judged_record(check)
    if prompt is None:
        return
    in_own_chats = any(name not in CONVERSATIONS for name in prompt.unmatched)
    if in_own_chats or prompt.lacks_template:
        yield _other_prompt(check, "")


@rules.rule("error", unless=[*_OTHER_CAUSES, "no-chat-template"], server_setting=True)
def other_tool_prompt(check: Check) -> Problems:
    """The training data has tools, and no chat template was found that renders them as training did."""
    if set(_unmatched(check, in_data=True)).intersection(WITH_TOOLS):
        yield _other_prompt(check, " for the tools in the training data")


@rules.rule("error", unless=[*_OTHER_CAUSES, "no-chat-template"], server_setting=True)
def partial_chat_template(check: Check) -> Problems:
    """The training data has system prompts or earlier reasoning, and no chat template was found that renders those."""
    kinds = [name for name in _unmatched(check, in_data=True) if name not in WITH_TOOLS]
    if kinds:
        yield _other_prompt(check, f" for {some(kinds)}, which the training data has")


@rules.rule("note")
def saved_template_differs(check: Check) -> Problems:
    """The chat template that was saved with the tokenizer is not the one that training used.

    LLaMA-Factory and ms-swift format their data with templates of their own, and leave the tokenizer's unchanged.
    """
    if check.facts.prompt and not check.facts.prompt.saved_template_agrees:
        yield Problem(
            "The chat template that was saved with the tokenizer gives other tokens than training used.",
            Remedy("Do not build prompts for this adapter with it."),
        )


@rules.rule("unchecked", unless=["unknown-base", "no-chat-template", *_OTHER_CAUSES])
def uncompared_prompt(check: Check) -> Problems:
    """It is not known whether the server renders the conversations of the training data as training did.

    The chat template did not finish in time. Or the server renders some kind of conversation differently, and the data
    could not be searched for that kind, as when it is streamed or large.
    """
    prompt = check.facts.prompt
    if prompt and prompt.base_template_agrees is None and prompt.in_data.get(PLAIN[0], False) is not False:
        yield Problem(
            "The base model's prompts were not compared with training's, because the chat template did not finish.",
            Remedy("Correct the template, which takes seconds for a short conversation."),
        )
    kinds = _unmatched(check, in_data=None)
    if kinds:
        yield Problem(
            f"For a conversation with {some(kinds)}, the server's prompt is not training's. It is not known whether "
            "the training data has such conversations.",
            Remedy("Train on a data set that is not streamed, or with another template."),
        )
