"""Recording the prompt that was trained, and making the files with which vLLM renders the same one.

vLLM takes the tokenizer, the chat template and the stop tokens from the base, and ignores those in an adapter's folder.
"""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer

from servable_lora.artifacts.base_model import stop_ids
from servable_lora.artifacts.prompt_record import FLAG_PATHS, SERVING_FOLDER, Prompt, PromptFlag
from servable_lora.formats.small_files import read_optional
from servable_lora.training.log import logger
from servable_lora.training.undisturbed import TEMPLATE_SECONDS, TemplateTimeout, own_random_state, template_time_limit
from servable_lora.training.upstream import Trainer

Tokenizer = Any  # transformers has several classes, and a processor may stand in for them
Messages = list[dict[str, str]]
TokenIds = tuple[int, ...] | None

QUESTION = {"role": "user", "content": "What is two plus two?"}
ANSWER = {"role": "assistant", "content": "Four."}
CONVERSATIONS = ([QUESTION], [QUESTION, ANSWER, {"role": "user", "content": "And three plus three?"}])

_MAX_CHARACTERS = 100_000
_endless: set[str] = set()  # the templates that have run out of time, and are not tried again


@dataclass(frozen=True)
class Renderer:
    """How a trainer turns a conversation into tokens."""

    tokenizer: Tokenizer
    saved_template: str | None
    template: str | None
    """TRL may train with a variant of the template that it saves."""
    variables: dict[str, Any]
    llamafactory: Any
    """LLaMA-Factory's `Template`, which takes the place of the tokenizer's."""

    @classmethod
    def of(cls, trainer: Trainer) -> "Renderer | None":
        holder = trainer.processing_class if trainer.processing_class is not None else trainer.data_collator
        tokenizer = getattr(holder, "tokenizer", holder)
        if not hasattr(tokenizer, "get_vocab"):
            return None
        saved = _template_of(holder) or _template_of(tokenizer)
        own = getattr(trainer.data_collator, "template", None)
        variables = getattr(trainer.args, "chat_template_kwargs", None) or {}
        return cls(
            tokenizer, saved, _template_of(trainer) or saved, variables, own if hasattr(own, "encode_oneturn") else None
        )

    def prompts(self) -> tuple[TokenIds, ...]:
        if self.llamafactory is None:
            return _prompts(self.tokenizer, self.template, self.variables)
        return tuple(tuple(self.llamafactory.encode_oneturn(self.tokenizer, [*c, ANSWER])[0]) for c in CONVERSATIONS)

    def stop_token_id(self) -> int | None:
        """The first special token after an answer, or else the EOS that trainers append."""
        if self.llamafactory is None:
            ids = _render(self.tokenizer, self.template, [QUESTION, ANSWER], self.variables)
        else:
            ids = self.llamafactory.encode_oneturn(self.tokenizer, [QUESTION, ANSWER])[1]
        ending = self.tokenizer.decode(ids or []).partition(ANSWER["content"])[2]
        special = {id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        after = self.tokenizer.encode(ending, add_special_tokens=False)
        return next((int(id_) for id_ in after if id_ in special), self.tokenizer.eos_token_id)

    def candidate_templates(self) -> Iterator[str]:
        """Templates that may render as training did. Each is tried before it is offered."""
        if self.template:
            yield self.template
            # The server's tokenizer has the base model's special tokens, and a request passes no variables.
            values = {"bos_token": self.tokenizer.bos_token, "eos_token": self.tokenizer.eos_token, **self.variables}
            yield (
                "".join(f"{{% set {k} = {json.dumps(v)} %}}" for k, v in values.items() if v is not None)
                + self.template
            )
        if self.llamafactory is not None:
            with contextlib.suppress(AttributeError, ValueError):  # private, and not every template has a Jinja form
                yield self.llamafactory._get_jinja_template(self.tokenizer)


def record(renderer: Renderer, base_folder: Path | None) -> tuple[Prompt, dict[str, bytes]]:
    """The record, and the files that its flags need, by their path in an adapter's folder."""
    _endless.clear()
    tokenizer, trained, stop = renderer.tokenizer, renderer.prompts(), renderer.stop_token_id()
    vocabulary = tokenizer.get_vocab()
    prompt = Prompt(
        source="tokenizer" if renderer.llamafactory is None else "llamafactory",
        vocabulary_sha256=_sha256(json.dumps(sorted(vocabulary.items()))),
        chat_template_sha256=_sha256(renderer.saved_template) if renderer.saved_template else None,
        eos_token=tokenizer.eos_token,
        stop_token=None if stop is None else tokenizer.convert_ids_to_tokens(stop),
        token_ids=trained,
        saved_template_agrees=_agree(trained, _prompts(tokenizer, renderer.saved_template)),
    )
    if base_folder is None or renderer.template in _endless or (served := _load_tokenizer(base_folder)) is None:
        return prompt, {}

    flags: list[PromptFlag] = []
    files = {}
    template = read_optional(base_folder / "chat_template.json").get("chat_template") or _template_of(served)
    if vocabulary != served.get_vocab():
        flags.append("--tokenizer")
        files.update(_tokenizer_files(tokenizer))
        served, template = tokenizer, _template_of(tokenizer)
    agrees = _agree(trained, _prompts(served, template))
    if not agrees and (
        right := next((t for t in renderer.candidate_templates() if _agree(trained, _prompts(served, t))), None)
    ):
        flags.append("--chat-template")
        files[FLAG_PATHS["--chat-template"]] = right.encode()
    if generation := _generation_config(base_folder, served.eos_token_id, stop):
        flags.append("--generation-config")
        files[f"{SERVING_FOLDER}/generation_config.json"] = json.dumps(generation, indent=2).encode()
    return msgspec.structs.replace(prompt, base_template_agrees=agrees, flags=tuple(flags)), files


def _template_of(holder: object) -> str | None:
    template = getattr(holder, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    return template if isinstance(template, str) else None


def _render(tokenizer: Tokenizer, template: str | None, messages: Messages, variables: dict[str, Any]) -> TokenIds:
    """As vLLM's chat route and TRL both do it: the template's text, with no special tokens added."""
    if template is None or template in _endless:
        return None
    prompt = messages[-1]["role"] == "user"
    try:
        with own_random_state(), template_time_limit():  # Jinja has loops, and a `random` filter
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=prompt, tokenize=False, **variables
            )
    except TemplateTimeout:
        logger.warning("A chat template took more than %g s for a short conversation.", TEMPLATE_SECONDS)
        _endless.add(template)
        return None
    except Exception:  # a template is a program, and may refuse a conversation in any way
        return None
    return tuple(tokenizer.encode(text[:_MAX_CHARACTERS], add_special_tokens=False))


def _prompts(
    tokenizer: Tokenizer, template: str | None, variables: dict[str, Any] | None = None
) -> tuple[TokenIds, ...]:
    return tuple(_render(tokenizer, template, messages, variables or {}) for messages in CONVERSATIONS)


def _agree(trained: tuple[TokenIds, ...], other: tuple[TokenIds, ...]) -> bool:
    return all(ours is None or ours == theirs for ours, theirs in zip(trained, other, strict=True))


def _generation_config(base_folder: Path, eos: int | None, stop: int | None) -> dict[str, Any] | None:
    """The base model's, with `stop` among its stop tokens. None if vLLM stops there anyway.

    vLLM stops at the tokenizer's EOS and at this file's `eos_token_id`. `--override-generation-config` does not
    reach that field (vllm/config/model.py, 0.32 and 0.35), so the flag has to name a folder.
    """
    ids = stop_ids(base_folder)
    return (
        None
        if stop in (None, eos, *ids)
        else {**read_optional(base_folder / "generation_config.json"), "eos_token_id": [*ids, stop]}
    )


def _load_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception:  # it may need remote code, or a library that is not installed
        logger.debug("The base model's tokenizer could not be loaded.", exc_info=True)
        return None


def _tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {f"{SERVING_FOLDER}/{path.name}": path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
