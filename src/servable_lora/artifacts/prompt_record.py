"""How training turned a conversation into tokens, set beside how vLLM would."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.formats.chat_templates import CONVERSATIONS, PLAIN, WITH_TOOLS
from servable_lora.formats.tokenizer_files import TEMPLATE_FILE, Tokenizer

SERVING_FOLDER = "servable"
"""The folder, in an adapter's own, for converted adapters and the files that the serve command's prompt flags name."""
INITIAL_FOLDER = f"{SERVING_FOLDER}/.initial"
"""The folder, in a run's output folder, that holds the adapters as they were before the first step.

Initializations such as PiSSA need them.
"""

PromptFlag = Literal["--tokenizer", "--chat-template", "--generation-config"]
FLAG_PATHS: dict[PromptFlag, str] = {
    "--tokenizer": SERVING_FOLDER,
    "--chat-template": f"{SERVING_FOLDER}/{TEMPLATE_FILE}",
    "--generation-config": SERVING_FOLDER,
}


class Prompt(msgspec.Struct, frozen=True, kw_only=True):
    """The tokenizer, template and stop token that training used, shown on fixed neutral conversations."""

    source: Literal["tokenizer", "llamafactory", "ms-swift"]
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
    """Null if the base model's tokenizer could not be loaded."""
    flags: tuple[PromptFlag, ...] = ()
    """What vLLM needs in order to render and stop as training did."""
    chats_sha256: tuple[str | None, ...] = ()
    """Of the token ids of each conversation that was given as `chats`."""
    unmatched: tuple[str, ...] = ()
    """The conversations for which vLLM gives other tokens than training did, even with `flags`."""
    date: str | None = None
    """The day on which the prompts were rendered, if the template puts that into them."""
    stop_token_id: int | None = None
    data_has_tools: bool = False
    """Whether the training data is known to have a column of tools."""
    template_name: str | None = None
    """The framework's name for its template."""
    in_data: dict[str, bool | None] = {}
    """Whether the training data has each kind of conversation. Null if it could not be read."""
    derived_because: str | None = None
    """If the written template comes from the training rows: what they have that the trainer's template lacks."""
    text_ids: tuple[int, ...] | None = None
    """For an embedding model that puts each text into its chat template, the ids that it makes of a fixed text."""
    needs_own_tokenizer: bool = False
    """Whether only the written tokenizer gives the ids of training, although the base model's has the same tokens."""

    @property
    def template_in_words(self) -> str:
        framework = {"llamafactory": "LLaMA-Factory", "ms-swift": "ms-swift"}.get(self.source)
        if framework is None:
            return "training's chat template"
        return f"{framework}'s template {self.template_name or ''}".rstrip()

    @property
    def lacks_template(self) -> bool:
        """Whether no template was found even for plain conversations."""
        return self.base_template_agrees is False and "--chat-template" not in self.flags

    @property
    def is_plain_text(self) -> bool:
        """Whether the training data is known to have no conversations."""
        return self.data_has(PLAIN[0]) is False

    @property
    def trained_stop_token(self) -> str | None:
        return self.eos_token if self.is_plain_text else self.stop_token

    def data_has(self, conversation: str) -> bool | None:
        """Whether training had conversations of this kind. None if its data could not be read."""
        if conversation in self.in_data:
            return self.in_data[conversation]
        if conversation in WITH_TOOLS:
            return self.data_has_tools
        return conversation in PLAIN or conversation not in CONVERSATIONS  # the user's own chats are like the data


def ids_digest(ids: Sequence[int]) -> str:
    return hashlib.sha256(json.dumps(list(ids)).encode()).hexdigest()


class PromptOptions(NamedTuple):
    """What a server's flags say about prompts. None stands for the base model's."""

    tokenizer: str | None = None
    chat_template: str | None = None
    generation_config: str | None = None
    variables: Mapping[str, Any] = {}
    unchecked: tuple[str, ...] = ()
    """Further flags that can change a prompt."""
    stop_ids: tuple[int, ...] = ()
    """Further tokens at which the server stops."""
    chooses_sampling: bool = False
    """Whether they give a request without settings other ones than the model's generation config has."""


class PromptComparison(NamedTuple):
    """How the server's prompts compare with those of training."""

    other_vocabulary: bool = False
    """Whether the tokenizer that was saved with the adapter has other tokens than the base model's."""
    differences: tuple[tuple[PromptFlag, str], ...] = ()
    """Each difference, with the flag that decides it."""
    unchecked: tuple[str, ...] = ()
    syntax_error: str | None = None
    """The syntax error in the chat template that the server would get."""
    scoring_template: str | None = None
    """For a model that scores the token before a final EOS: the server's template without that EOS, if it has one."""
    appends_eos: bool = False
    """For such a model, whether the server's tokenizer ends every text with EOS."""
    tokenizer_needs_transformers_5: bool | None = None
    """Of the tokenizer that `--tokenizer` names. None if the server gets the base model's."""


class PromptNeed(NamedTuple):
    flag: PromptFlag
    path: str | None
    """The flag's value, relative to the adapter's folder. None if no file there is suitable."""
    reason: str


def prompt_needs(
    recorded: Prompt | None, saved: Tokenizer | None, base: BaseModel | None, other_vocabulary: bool
) -> tuple[PromptNeed, ...]:
    """Return the prompt flags that a server needs for this adapter, each with its reason.

    They come from the record of training. Without one, they come from the tokenizer files beside the adapter.
    """
    if recorded:
        return _recorded_needs(recorded)
    if saved is None or base is None or base.chat_templates is None:
        return ()

    needs = []
    folder = "." if saved.has_vocabulary else None
    if other_vocabulary:
        reason = "The adapter's tokenizer has other tokens than the base model's."
        needs.append(PromptNeed("--tokenizer", folder, reason))

    if saved.templates and saved.templates[0] not in base.chat_templates:
        reason = "The chat template saved with the adapter is not the base model's."
        if saved.has_template_file:
            needs.append(PromptNeed("--chat-template", TEMPLATE_FILE, reason))
        else:
            needs.append(PromptNeed("--tokenizer", folder, reason))

    eos = saved.eos_token
    base_has_other_eos = base.eos_token not in (None, eos)
    if eos and base_has_other_eos and saved.added_tokens.get(eos) not in base.stop_ids:
        reason = f"The adapter's tokenizer ends an answer with {eos}, where the base model does not stop."
        needs.append(PromptNeed("--tokenizer", folder, reason))
    return tuple(needs)


def _recorded_needs(recorded: Prompt) -> tuple[PromptNeed, ...]:
    reasons = {
        "--tokenizer": "The base model's tokenizer would not give the tokens that training used.",
        "--chat-template": f"The base model's chat template gives other tokens than {recorded.template_in_words}.",
        "--generation-config": f"Training ended answers with {recorded.stop_token}, and the base model does not.",
    }
    if recorded.derived_because:
        reasons["--chat-template"] = f"The training rows {recorded.derived_because}, so a chat template was written."
    return tuple(PromptNeed(flag, FLAG_PATHS[flag], reasons[flag]) for flag in recorded.flags)
