"""Is there a chat template that renders the trained prompt, and can the model end an answer?"""

from pathlib import PurePosixPath

from servable_lora.formats.chat_templates import CONVERSATIONS
from servable_lora.rules import CheckInput, Problem, Problems, Remedy, RuleGroup, Target
from servable_lora.rules.conventions import conventions, flag_name
from servable_lora.text import some

rules = RuleGroup("The prompt")


def _in_command(check: CheckInput[Target], flag: str) -> str:
    return f"The serve command includes {flag_name(check.target, flag)}, which applies to every model on that server."


@rules.rule("note", unless=["new-vocabulary"])
def prompt_flag(check: CheckInput[Target]) -> Problems:
    """Training used another tokenizer, chat template or stop token than the base model has.

    The server ignores the tokenizer files in an adapter's folder, so the serve command points it to `servable/`.
    """
    if check.prompt and check.target.prompt_options is None:
        for need in check.prompt_needs:
            yield Problem(need.reason, Remedy(_in_command(check, need.flag)))


@rules.rule("warning", unless=["new-vocabulary"])
def tokenizer_drift(check: CheckInput[Target]) -> Problems:
    """The tokenizer or chat template that was saved with the adapter is not the base model's, and is ignored.

    No manifest records what training used, so the saved files are assumed to show it.
    """
    if check.prompt is None and check.target.prompt_options is None:
        for need in check.prompt_needs:
            where = f"{check.target.name} with {flag_name(check.target, need.flag)}"
            lacking = f"Save the whole tokenizer beside the adapter, and pass that folder to {where}."
            yield Problem(need.reason, Remedy(_in_command(check, need.flag) if need.path else lacking))


@rules.rule("error", unless=["new-vocabulary", "invalid-flag", "manifest-mismatch"], server_setting=True)
def missing_prompt_flag(check: CheckInput[Target]) -> Problems:
    """The server renders another prompt than training did, or does not stop where training ended an answer.

    Its tokenizer, chat template and stop tokens are the base model's unless a flag says otherwise. It ignores those
    in an adapter's folder.
    """
    needs = {need.flag: need.path for need in check.prompt_needs if need.path}
    for flag, difference in check.prompts.differences:
        own = flag_name(check.target, flag)
        if chosen := flag if flag in needs else "--tokenizer" if "--tokenizer" in needs else None:
            words = conventions(check.target).prompt_flag(chosen, str(PurePosixPath("ADAPTER", needs[chosen])))
            remedy = f"Start the server with {' '.join(words) or f'the {own} that `servable-lora verify` prints'}."
        else:
            remedy = (
                f"Give the server what training used, with {own}. If that was the base model's, leave the flag out."
            )
        yield Problem(difference, Remedy(remedy))


@rules.rule("unchecked", unless=["missing-prompt-flag", "unreadable-tokenizer", "invalid-flag", "manifest-mismatch"])
def unchecked_prompt(check: CheckInput[Target]) -> Problems:
    """The server's prompts could not be compared with training's, most often because a file is on another machine."""
    for reason in () if check.smoke and check.smoke.same_prompts else check.prompts.unchecked:
        yield Problem(
            f"The server's prompts were not compared with training's: {reason}.",
            Remedy("Run the check where the server's files are, or compare on the server itself with --smoke URL."),
        )


@rules.rule("unchecked")
def unreadable_tokenizer(check: CheckInput[Target]) -> Problems:
    """A tokenizer file of the adapter or the base model is damaged, too large, or a Git LFS pointer."""
    saved = None if check.prompt else check.adapter.tokenizer  # a manifest's record takes its place
    for owner, error in [("adapter", saved and saved.error), ("base model", check.base and check.base.tokenizer_error)]:
        if error:
            yield Problem(
                f"The {owner}'s tokenizer could not be read, so the two were not compared: {error}.",
                Remedy("Copy or download the file again."),
            )


@rules.rule("warning", unless=["new-vocabulary"])
def untrained_stop_token(check: CheckInput[Target]) -> Problems:
    """The base model has never learned the token that ends an answer, and the adapter does not train `lm_head`.

    This is the usual result of training a pretrained model, such as Llama 3 or Qwen2.5, with the chat template of its
    instruct version. The model is served as it was trained, but it is unlikely ever to stop.
    """
    if check.untrained_stop_token and not any(pair.module.endswith("lm_head") for pair in check.adapter.pairs):
        yield Problem(
            f"The base model has never learned {check.untrained_stop_token}: its weights for that token are zero, or "
            "nearly equal to those of unused tokens. Answers may never end.",
            Remedy(
                "Train on the instruct model, or with the base model's own EOS token. "
                "Or train lm_head too, and merge the result with `servable-lora fix --merge`."
            ),
        )


@rules.rule("warning", unless=["new-vocabulary", "missing-prompt-flag"])
def no_chat_template(check: CheckInput[Target]) -> Problems:
    """The base model's chat template gives other tokens than training used, and so does every available template."""
    if (prompt := check.prompt) is None:
        return
    in_own_chats = any(name not in CONVERSATIONS for name in prompt.unmatched)
    if in_own_chats or (prompt.base_template_agrees is False and "--chat-template" not in prompt.flags):
        yield Problem(
            "No available chat template gives the tokens that training used, so chat requests get a different prompt.",
            Remedy("Write one for --chat-template, or build prompts as training did and send them to /v1/completions."),
        )


@rules.rule("warning", unless=["new-vocabulary", "missing-prompt-flag"])
def other_tool_prompt(check: CheckInput[Target]) -> Problems:
    """The training data has tools, and no available chat template renders them as training did.

    LLaMA-Factory and ms-swift format tools in their own code. If the base model's template has no tools, the server
    leaves them out of the prompt.
    """
    prompt = check.prompt
    if prompt and prompt.data_has_tools and "tools" in prompt.unmatched and not no_chat_template.fires(check):
        yield Problem(
            "The training data has tools, but a chat request with tools gets another prompt, which may lack them.",
            Remedy(
                "Give the server a --chat-template that renders them as training did, or build prompts as training "
                "did and send them to /v1/completions."
            ),
        )


@rules.rule("note", unless=["missing-prompt-flag"])
def partial_chat_template(check: CheckInput[Target]) -> Problems:
    """The chat template renders plain conversations as training did, and no available one does so for all kinds.

    LLaMA-Factory formats tools in its own code, and has no Jinja template for that.
    """
    if check.prompt is None or no_chat_template.fires(check):
        return
    if kinds := [kind for kind in check.prompt.unmatched if kind != "tools" or not check.prompt.data_has_tools]:
        yield Problem(
            f"For a conversation with {some(kinds)}, the server's prompt is not training's.",
            Remedy(
                "If your data has such conversations, write a template for --chat-template, and test it with chats=."
            ),
        )


@rules.rule("note")
def saved_template_differs(check: CheckInput[Target]) -> Problems:
    """The chat template that was saved with the tokenizer is not the one that training used.

    LLaMA-Factory and ms-swift format their data with templates of their own, and leave the tokenizer's unchanged.
    """
    if check.prompt and not check.prompt.saved_template_agrees:
        yield Problem(
            "The chat template that was saved with the tokenizer gives other tokens than training used.",
            Remedy("Do not build prompts for this adapter with it."),
        )


@rules.rule("note", unless=["unknown-base"])
def uncompared_prompt(check: CheckInput[Target]) -> Problems:
    """The base model's template and stop tokens were not compared with those of training.

    Its tokenizer could not be loaded, or the chat template of training did not finish in time.
    """
    if check.prompt and check.prompt.base_template_agrees is None:
        yield Problem(
            "The base model's prompts were not compared with training's: its tokenizer could not be loaded, or the "
            "chat template did not finish.",
            Remedy("Compare prompt.token_ids in the manifest with what the server's /tokenize route gives."),
        )
