"""Is there a chat template that renders the trained prompt, and can the model end an answer?"""

from servable_lora.rules import CheckInput, Problem, Problems, Remedy, RuleGroup, Target

rules = RuleGroup("The prompt")


@rules.rule("warning", unless=["new-vocabulary"])
def untrained_stop_token(check: CheckInput[Target]) -> Problems:
    """The base model has never learned the token that ends an answer, and the adapter does not train `lm_head`.

    This is the usual result of training a pretrained model, such as Llama 3, with the chat template of its instruct
    version. The model is served as it was trained, but it is unlikely ever to stop.
    """
    if check.untrained_stop_token and not any(pair.module.endswith("lm_head") for pair in check.adapter.pairs):
        yield Problem(
            f"The base model's embedding of {check.untrained_stop_token} is zero, so answers may never end.",
            Remedy(
                "Train on the instruct model, or with the base model's own EOS token. "
                "Or train lm_head too, and merge the result with `servable-lora fix --merge`."
            ),
        )


@rules.rule("warning", unless=["new-vocabulary"])
def no_chat_template(check: CheckInput[Target]) -> Problems:
    """The base model's chat template gives other tokens than training used, and so does every available template."""
    if check.prompt and check.prompt.base_template_agrees is False and "--chat-template" not in check.prompt.flags:
        yield Problem(
            "No available chat template gives the tokens that training used, so chat requests get a different prompt.",
            Remedy("Write one for --chat-template, or build prompts as training did and send them to /v1/completions."),
        )


@rules.rule("note")
def saved_template_differs(check: CheckInput[Target]) -> Problems:
    """The chat template that was saved with the tokenizer is not the one that training used.

    LLaMA-Factory formats its data with its own `template`, and usually leaves the tokenizer's template unchanged.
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
