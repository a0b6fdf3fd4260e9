"""Recording the prompt that was trained, and making the files with which vLLM renders the same one.

vLLM takes the tokenizer, the chat template and the stop tokens from the base, and ignores those in an adapter's folder.
"""

import contextlib
import datetime
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer

from servable_lora.artifacts.base_model import stop_ids
from servable_lora.artifacts.prompt_record import FLAG_PATHS, SERVING_FOLDER, Prompt, PromptFlag, ids_digest
from servable_lora.formats.chat_templates import ANSWER, CONVERSATIONS, PLAIN, QUESTION, Chat, with_own
from servable_lora.formats.small_files import read_optional
from servable_lora.training.log import logger
from servable_lora.training.own_templates import LlamaFactoryTemplate, OwnTemplate, SwiftTemplate
from servable_lora.training.undisturbed import TEMPLATE_SECONDS, TemplateTimeout, own_random_state, template_time_limit
from servable_lora.training.upstream import Trainer

Tokenizer = Any  # transformers has several classes, and a processor may stand in for them
TokenIds = tuple[int, ...] | None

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
    own: OwnTemplate | None = None
    """The framework's, which takes the place of the tokenizer's."""
    data_has_tools: bool = False

    @classmethod
    def of(cls, trainer: Trainer) -> "Renderer | None":
        holder = trainer.processing_class if trainer.processing_class is not None else trainer.data_collator
        if (found := cls.of_tokenizer(holder)) is None:
            return None
        own: OwnTemplate | None = None
        if hasattr(template := getattr(trainer.data_collator, "template", None), "encode_oneturn"):
            own = LlamaFactoryTemplate(template, found.tokenizer)
        elif hasattr(template := getattr(trainer, "template", None), "template_meta"):
            own = SwiftTemplate(template, found.tokenizer)
        variables = getattr(trainer.args, "chat_template_kwargs", None) or {}
        data = getattr(trainer, "train_dataset", None)
        columns = getattr(getattr(data, "dataset", data), "column_names", None) or ()  # ms-swift wraps its rows
        template = _template_of(trainer) or found.template
        return replace(found, template=template, variables=variables, own=own, data_has_tools="tools" in columns)

    @classmethod
    def of_tokenizer(cls, holder: object) -> "Renderer | None":
        """Or of a processor that has one."""
        tokenizer = getattr(holder, "tokenizer", holder)
        saved = _template_of(holder) or _template_of(tokenizer)
        return cls(tokenizer, saved, saved, {}) if hasattr(tokenizer, "get_vocab") else None

    def prompt(self, chat: Chat) -> TokenIds:
        if self.own is None:
            return _render(self.tokenizer, self.template, chat, self.variables)
        with contextlib.suppress(Exception), own_random_state():  # not every template has a form for tools
            return tuple(self.own.prompt(chat))
        return None

    def stop_token_id(self) -> int | None:
        """The first special token after an answer, or else the EOS that trainers append."""
        if self.own is None:
            ids = _render(self.tokenizer, self.template, {"messages": [QUESTION, ANSWER]}, self.variables)
        else:
            ids = tuple(self.own.answer())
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
        if self.own is not None:
            yield from self.own.as_jinja()


def record(renderer: Renderer, base_folder: Path | None, own: Sequence[Chat]) -> tuple[Prompt, dict[str, bytes]]:
    """The record, and the files that its flags need, by their path in an adapter's folder."""
    _endless.clear()
    tokenizer, chats, stop = renderer.tokenizer, with_own(own), renderer.stop_token_id()
    trained, vocabulary = {name: renderer.prompt(chat) for name, chat in chats.items()}, tokenizer.get_vocab()

    def misses(tokenizer: Tokenizer, template: str | None) -> set[str]:
        return {name for name, ids in trained.items() if ids and ids != _render(tokenizer, template, chats[name], {})}

    missed_by_saved = misses(tokenizer, renderer.saved_template)
    prompt = Prompt(
        source=renderer.own.source if renderer.own else "tokenizer",
        vocabulary_sha256=_sha256(json.dumps(sorted(vocabulary.items()))),
        chat_template_sha256=_sha256(renderer.saved_template) if renderer.saved_template else None,
        eos_token=tokenizer.eos_token,
        stop_token=None if stop is None else tokenizer.convert_ids_to_tokens(stop),
        stop_token_id=stop,
        token_ids=tuple(trained[name] for name in CONVERSATIONS),
        chats_sha256=tuple(ids_digest(ids) if ids else None for ids in list(trained.values())[len(CONVERSATIONS) :]),
        saved_template_agrees=not missed_by_saved,
        data_has_tools=renderer.data_has_tools,
        date=str(datetime.date.today()) if "strftime_now" in (renderer.template or "") else None,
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
    missed, better = misses(served, template), None
    for candidate in renderer.candidate_templates() if missed else ():
        if (found := misses(served, candidate)).isdisjoint(PLAIN) and (found < missed or not missed.isdisjoint(PLAIN)):
            missed, better = found, candidate
    if better:
        flags.append("--chat-template")
        files[FLAG_PATHS["--chat-template"]] = better.encode()
    if generation := _generation_config(base_folder, served.eos_token_id, stop):
        flags.append("--generation-config")
        files[f"{SERVING_FOLDER}/generation_config.json"] = json.dumps(generation, indent=2).encode()
    return msgspec.structs.replace(
        prompt,
        saved_template_agrees=missed_by_saved <= missed.difference(PLAIN),
        base_template_agrees=not better and missed.isdisjoint(PLAIN),
        flags=tuple(flags),
        unmatched=tuple(name for name in chats if name in missed),
    ), files


def _template_of(holder: object) -> str | None:
    template = getattr(holder, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    return template if isinstance(template, str) else None


def _render(tokenizer: Tokenizer, template: str | None, chat: Chat, variables: Mapping[str, Any]) -> TokenIds:
    """As vLLM's chat route and TRL both do it: the template's text, with no special tokens added."""
    if template is None or template in _endless:
        return None
    options = {"tools": chat.get("tools"), "add_generation_prompt": chat["messages"][-1]["role"] != "assistant"}
    try:
        with own_random_state(), template_time_limit():  # Jinja has loops, and a `random` filter
            text = tokenizer.apply_chat_template(
                chat["messages"], chat_template=template, tokenize=False, **{**variables, **options}
            )
    except TemplateTimeout:
        logger.warning("A chat template took more than %g s for a short conversation.", TEMPLATE_SECONDS)
        _endless.add(template)
        return None
    except Exception:  # a template is a program, and may refuse a conversation in any way
        return None
    return tuple(tokenizer.encode(text[:_MAX_CHARACTERS], add_special_tokens=False))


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
