"""How training turned a conversation into tokens, set beside how vLLM would."""

from typing import Literal

import msgspec

SERVING_FOLDER = "servable"
"""In an adapter's folder, the files that the serve command's prompt flags point to."""

PromptFlag = Literal["--tokenizer", "--chat-template", "--generation-config"]
FLAG_PATHS: dict[PromptFlag, str] = {
    "--tokenizer": SERVING_FOLDER,
    "--chat-template": f"{SERVING_FOLDER}/chat_template.jinja",
    "--generation-config": SERVING_FOLDER,
}


class Prompt(msgspec.Struct, frozen=True, kw_only=True):
    """The tokenizer, template and stop token that training used, shown on fixed neutral conversations."""

    source: Literal["tokenizer", "llamafactory"]
    """Whose template rendered the training data."""
    vocabulary_sha256: str
    chat_template_sha256: str | None
    """Of the template saved with the tokenizer."""
    eos_token: str | None
    stop_token: str | None
    """The token that ends an answer."""
    token_ids: tuple[tuple[int, ...] | None, ...]
    """Each conversation's prompt, or null where there is no template for it."""
    saved_template_agrees: bool
    base_template_agrees: bool | None = None
    """Null if the base's tokenizer could not be loaded."""
    flags: tuple[PromptFlag, ...] = ()
    """What vLLM needs in order to render and stop as training did."""
