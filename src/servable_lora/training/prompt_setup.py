"""A tokenizer and a chat template with which a server could be started, and the files that it needs for them."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from servable_lora.artifacts.base_model import stop_ids
from servable_lora.artifacts.prompt_record import FLAG_PATHS, SERVING_FOLDER, PromptFlag
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.small_files import read_optional
from servable_lora.formats.tokenizer_files import rewrite_for_transformers_4
from servable_lora.training.log import logger
from servable_lora.training.undisturbed import TEMPLATE_SECONDS, TemplateTimeout, own_random_state, template_time_limit

Tokenizer = Any  # transformers has several classes, and a processor may stand in for them
TokenIds = tuple[int, ...] | None

_MOST_ADDED_CHARACTERS = 100_000
endless_templates: set[str] = set()
"""Those that have run out of time, and are not tried again."""


class PromptSetup(NamedTuple):
    tokenizer: Tokenizer
    template: str | None
    tokenizer_files: Mapping[str, bytes] = {}
    """The tokenizer's saved files. This is empty for the base model's tokenizer."""
    has_new_template: bool = False
    needs_own_tokenizer: bool = False

    def render(self, chat: Chat) -> TokenIds:
        return render(self.tokenizer, self.template, chat, {})

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def with_template(self, template: str) -> "PromptSetup":
        return self._replace(template=template, has_new_template=True)


def render(tokenizer: Tokenizer, template: str | None, chat: Chat, variables: Mapping[str, Any]) -> TokenIds:
    """Return the ids of the template's text with no special tokens added, as vLLM's chat route and TRL both do."""
    if template is None or template in endless_templates:
        return None
    wants_answer = chat.get("add_generation_prompt", chat["messages"][-1]["role"] != "assistant")
    options = {**variables, "tools": chat.get("tools"), "add_generation_prompt": wants_answer}

    def text_of(messages: list[dict[str, Any]]) -> str:
        return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    try:
        with own_random_state(), template_time_limit():  # Jinja has loops, and a `random` filter
            text = text_of(chat["messages"])
            if _lacks_content(text, chat):
                text = text_of([_in_parts(message) for message in chat["messages"]])
    except TemplateTimeout:
        logger.warning("A chat template took more than %g s for a short conversation.", TEMPLATE_SECONDS)
        endless_templates.add(template)
        return None
    except Exception:  # a template is a program, and may refuse a conversation in any way
        return None
    longest = len(str(chat)) + _MOST_ADDED_CHARACTERS
    return tuple(tokenizer.encode(text[:longest], add_special_tokens=False))


def _lacks_content(text: str, chat: Chat) -> bool:
    """Whether the template has passed over plain text. A server gives such a template each message as a list."""
    contents = [message.get("content") for message in chat["messages"]]
    texts = [content.strip() for content in contents if isinstance(content, str) and content.strip()]
    return bool(texts) and not any(content in text for content in texts)


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def usual_setup(tokenizer: Tokenizer, base_folder: Path) -> PromptSetup:
    """Return the base model's tokenizer and chat template.

    Return training's instead if the base model's tokenizer has other tokens, or cannot be shown to have the same.
    """
    served = load_tokenizer(base_folder)
    if served is None or served.get_vocab() != tokenizer.get_vocab():
        return PromptSetup(tokenizer, template_of(tokenizer), files_of(tokenizer))
    template = read_optional(base_folder / "chat_template.json").get("chat_template")
    return PromptSetup(served, template or template_of(served))


def as_served(files: Mapping[str, bytes] | None, base_folder: Path) -> PromptSetup | None:
    """Load a tokenizer's files as a server would: with the model's config, which can choose the tokenizer's class."""
    if files is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(base_folder / "config.json", Path(folder, "config.json"))
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        tokenizer = load_tokenizer(Path(folder))

    if tokenizer is None:
        return None
    return PromptSetup(tokenizer, None, files, needs_own_tokenizer=True)


def serving_files(
    setup: PromptSetup, base_folder: Path, stop: int | None
) -> tuple[tuple[PromptFlag, ...], dict[str, bytes]]:
    flags: list[PromptFlag] = []
    files = {f"{SERVING_FOLDER}/{name}": content for name, content in setup.tokenizer_files.items()}
    if files:
        flags.append("--tokenizer")
    if setup.template and setup.has_new_template:
        flags.append("--chat-template")
        files[FLAG_PATHS["--chat-template"]] = setup.template.encode()

    generation = _generation_config(base_folder, setup.tokenizer.eos_token_id, stop)
    if generation:
        flags.append("--generation-config")
        files[f"{SERVING_FOLDER}/generation_config.json"] = json.dumps(generation, indent=2).encode()
    return tuple(flags), files


def _generation_config(base_folder: Path, eos: int | None, stop: int | None) -> dict[str, Any] | None:
    """Return the base model's generation config with `stop` among its stop tokens, or None if vLLM stops there anyway.

    vLLM stops at the tokenizer's EOS and at this file's `eos_token_id`. `--override-generation-config` does not
    reach that field (vllm/config/model.py, 0.32 and 0.35), so the flag has to name a folder.
    """
    ids = stop_ids(base_folder)
    if stop in (None, eos, *ids):
        return None
    return {**read_optional(base_folder / "generation_config.json"), "eos_token_id": [*ids, stop]}


def template_of(holder: object) -> str | None:
    template = getattr(holder, "chat_template", None)
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None


def load_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception:  # it may need remote code, or a library that is not installed
        logger.debug("The base model's tokenizer could not be loaded.", exc_info=True)
        return None


def files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        rewrite_for_transformers_4(Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
