"""Record the prompt that was trained, and make the files with which vLLM renders the same one.

vLLM takes the tokenizer, the chat template and the stop tokens from the base, and ignores those in an adapter's folder.
"""

import contextlib
import datetime
import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from servable_lora.artifacts.prompt_record import Prompt, ids_digest
from servable_lora.formats.chat_templates import (
    ANSWER,
    CONVERSATIONS,
    PLAIN,
    QUESTION,
    WITH_TOOLS,
    Chat,
    with_own,
    without_final,
)
from servable_lora.training import data_turns, served_tokenizer
from servable_lora.training.derived_template import derive_template
from servable_lora.training.log import log_failure
from servable_lora.training.own_templates import LlamaFactoryTemplate, OwnTemplate, SwiftTemplate
from servable_lora.training.prompt_setup import (
    PromptSetup,
    TokenIds,
    Tokenizer,
    as_served,
    endless_templates,
    files_of,
    render,
    serving_files,
    template_of,
    usual_setup,
)
from servable_lora.training.undisturbed import own_random_state
from servable_lora.training.upstream import Trainer

_ANSWERED = {"messages": [QUESTION, ANSWER]}


@dataclass(frozen=True)
class Renderer:
    """How a trainer turns a conversation into tokens."""

    tokenizer: Tokenizer
    saved_template: str | None
    template: str | None
    """TRL may train with a variant of the template that it saves."""
    variables: dict[str, Any]
    own: OwnTemplate | None = None
    """The framework's own template, which takes the place of the tokenizer's."""
    data_has_tools: bool = False
    dataset: object = None
    processor: object = None
    """What the trainer was given as its tokenizer. For a multimodal model, that also processes images."""
    collator: object = None
    is_from_framework: bool = False
    """Whether a framework has said that it renders the data's own messages with `template`."""

    @classmethod
    def of(cls, trainer: Trainer) -> "Renderer | None":
        holder = trainer.processing_class
        if holder is None:
            holder = trainer.data_collator
        renderer = cls.of_tokenizer(holder)
        if renderer is None:
            return None

        own = _own_template(trainer, renderer.tokenizer)
        variables = getattr(trainer.args, "chat_template_kwargs", None) or {}
        dataset = getattr(trainer, "train_dataset", None)
        rows = getattr(dataset, "dataset", dataset)  # ms-swift wraps its rows
        columns = getattr(rows, "column_names", None) or ()
        return replace(
            renderer,
            template=template_of(trainer) or renderer.template,
            variables=variables,
            own=own,
            data_has_tools="tools" in columns,
            dataset=dataset,
            collator=trainer.data_collator,
        )

    @classmethod
    def of_tokenizer(cls, holder: object) -> "Renderer | None":
        """Return the renderer of a tokenizer, or of a processor that has one. Return None for anything else."""
        tokenizer = getattr(holder, "tokenizer", holder)
        template = template_of(holder) or template_of(tokenizer)
        if not hasattr(tokenizer, "get_vocab"):
            return None
        return cls(tokenizer, saved_template=template, template=template, variables={}, processor=holder)

    def prompt(self, chat: Chat) -> TokenIds:
        if self.own is None:
            return render(self.tokenizer, self.template, chat, self.variables)
        with contextlib.suppress(Exception), own_random_state():  # not every template has a form for tools
            return tuple(self.own.encode(chat))
        return None

    def stop_token_id(self) -> int | None:
        """Return the first special token after an answer, or else the EOS that trainers append."""
        ids = self.prompt(_ANSWERED)
        ending = self.tokenizer.decode(ids or []).partition(ANSWER["content"])[2]
        special_ids = {token_id for token_id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        ending_ids = self.tokenizer.encode(ending, add_special_tokens=False)
        eos_id: int | None = self.tokenizer.eos_token_id

        for token_id in ending_ids:
            if token_id in special_ids:
                return int(token_id)
        return eos_id

    def kinds_in_data(self, wanted: Collection[str]) -> data_turns.InData:
        def text_of(chat: Chat) -> str | None:
            ids = self.prompt(chat)
            if ids is None:
                return None
            return str(self.tokenizer.decode(ids))

        kinds: data_turns.InData = dict.fromkeys(CONVERSATIONS)
        with log_failure("search the training data"):
            kinds = data_turns.find_kinds(self.dataset, wanted, text_of, self.tokenizer.decode)
        if self.data_has_tools:
            kinds |= dict.fromkeys(WITH_TOOLS, True)
        return kinds


def _own_template(trainer: Trainer, tokenizer: Tokenizer) -> OwnTemplate | None:
    """Return LLaMA-Factory's or ms-swift's template, or None if the trainer has neither."""
    template = getattr(trainer.data_collator, "template", None)
    if hasattr(template, "encode_oneturn"):
        return LlamaFactoryTemplate(template, tokenizer)

    template = getattr(trainer, "template", None)
    if hasattr(template, "template_meta"):
        return SwiftTemplate(template)
    return None


class TrainedPrompt(NamedTuple):
    prompt: Prompt
    files: dict[str, bytes]
    """Those that the prompt's flags need, by their path in an adapter's folder."""
    setup: PromptSetup | None = None
    """That of a server with those flags. None if the base model's could not be tried."""
    base_template: str | None = None


def record(
    renderer: Renderer,
    base_folder: Path | None,
    own: Sequence[Chat],
    *,
    skips_eos: bool = False,
    embeds_as_chat: bool = False,
) -> TrainedPrompt:
    """Render the fixed conversations as the trainer would, and find a server's setup that gives the same ids.

    `skips_eos` is for a model that scores the token before a final EOS.
    `embeds_as_chat` is for an embedding model that puts each text into the chat template.
    """
    endless_templates.clear()
    tokenizer = renderer.tokenizer
    chats = with_own(own)
    stop = renderer.stop_token_id()
    trained = {name: renderer.prompt(chat) for name, chat in chats.items()}
    in_data = renderer.kinds_in_data(PLAIN)

    def misses(setup: PromptSetup) -> set[str]:
        """Return the names of the chats that the setup renders differently from training."""
        return {name for name, ids in trained.items() if ids and ids != setup.render(chats[name])}

    missed_by_saved = misses(PromptSetup(tokenizer, renderer.saved_template))
    ids_of_own_chats = list(trained.values())[len(CONVERSATIONS) :]
    prompt = Prompt(
        source=renderer.own.source if renderer.own else "tokenizer",
        template_name=renderer.own.name if renderer.own else None,
        vocabulary_sha256=_sha256(json.dumps(sorted(tokenizer.get_vocab().items()))),
        chat_template_sha256=_sha256(renderer.saved_template) if renderer.saved_template else None,
        eos_token=tokenizer.eos_token,
        stop_token=None if stop is None else tokenizer.convert_ids_to_tokens(stop),
        stop_token_id=stop,
        token_ids=tuple(trained[name] for name in CONVERSATIONS),
        chats_sha256=tuple(ids_digest(ids) if ids else None for ids in ids_of_own_chats),
        saved_template_agrees=not missed_by_saved,
        data_has_tools=renderer.data_has_tools,
        in_data=in_data,
        date=_date_in(renderer.template),
    )
    if base_folder is None or renderer.template in endless_templates:
        return TrainedPrompt(prompt, {})

    setup = usual_setup(tokenizer, base_folder)
    base_template = setup.template
    missed = misses(setup)
    base_template_agrees = missed.isdisjoint(PLAIN)
    if in_data[PLAIN[0]]:
        unknown = [name for name in CONVERSATIONS if name in missed and in_data[name] is None]
        if unknown:
            in_data = renderer.kinds_in_data(unknown)

    # A framework's template can only be imitated, so the base model's is kept if it renders all that the data has.
    needed = set(chats)
    if renderer.own is not None:
        needed = {name for name in chats if name in PLAIN or in_data.get(name) is not False}

    def shortfall(missed: set[str]) -> tuple[int, int]:
        return len(missed.intersection(PLAIN)), len(missed & needed)

    if missed & needed:
        for candidate in _other_setups(renderer, setup, base_folder):
            missed_by_candidate = misses(candidate)
            if missed_by_candidate.isdisjoint(PLAIN) and shortfall(missed_by_candidate) < shortfall(missed):
                setup = candidate
                missed = missed_by_candidate
                base_template_agrees = False
            if not missed & needed:
                break

    if skips_eos and setup.template:
        answered = setup.render(_ANSWERED)
        if answered and answered[-1] == tokenizer.eos_token_id:
            setup = setup.with_template(without_final(setup.template, tokenizer.eos_token))

    text_ids = None
    if embeds_as_chat:
        wrapping = _wrapping_each_text(setup, base_folder)
        if wrapping:
            setup = wrapping
            text_ids = tuple(wrapping.tokenizer.encode(QUESTION["content"]))

    flags, files = serving_files(setup, base_folder, stop)
    prompt = msgspec.structs.replace(
        prompt,
        saved_template_agrees=missed_by_saved <= missed.difference(PLAIN),
        base_template_agrees=base_template_agrees,
        flags=flags,
        unmatched=tuple(name for name in chats if name in missed),
        in_data=in_data,
        text_ids=text_ids,
        needs_own_tokenizer=setup.needs_own_tokenizer,
    )
    return TrainedPrompt(prompt, files, setup, base_template)


def _date_in(template: str | None) -> str | None:
    """Return today's date if the template may write it into a prompt."""
    if template and "strftime_now" in template:
        return str(datetime.date.today())
    return None


def _other_setups(renderer: Renderer, usual: PromptSetup, base_folder: Path) -> Iterator[PromptSetup]:
    """Yield the setups that may render as training did, the simplest first. The caller tries each before using it."""
    tokenizer = renderer.tokenizer
    own = renderer.own
    templates = []
    if renderer.template:
        # The server's tokenizer has the base model's special tokens, and a request passes no variables.
        values = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token, **renderer.variables}
        settings = ""
        for name, value in values.items():
            if value is not None:
                settings += f"{{% set {name} = {json.dumps(value)} %}}"
        templates = [renderer.template, settings + renderer.template]
    yield from map(usual.with_template, templates)

    if own is None:  # then training may have changed how its tokenizer splits a text
        trained = as_served(files_of(tokenizer), base_folder)
        if trained:
            yield from map(trained.with_template, templates)
        return

    def marked(chat: Chat) -> str:
        with own_random_state():
            return served_tokenizer.marked_text(tokenizer, lambda: own.encode(chat))

    whole = derive_template(lambda chat: marked(chat).replace(served_tokenizer.MARK, ""))
    if whole:
        yield usual.with_template(whole)

    splitting_files = served_tokenizer.splitting_at_marks(files_of(tokenizer))
    splitting = as_served(splitting_files, base_folder)
    if splitting:
        in_pieces = derive_template(marked)
        if in_pieces:
            yield splitting.with_template(in_pieces)


def _wrapping_each_text(setup: PromptSetup, base_folder: Path) -> PromptSetup | None:
    """Return a setup whose tokenizer gives a plain text the ids that it has as a user's message.

    Return None if no such tokenizer can be made.
    """

    def as_message(text: str) -> TokenIds:
        return setup.render({"messages": [{"role": "user", "content": text}], "add_generation_prompt": False})

    text = QUESTION["content"]
    message_ids = as_message(text) or ()
    text_ids = tuple(setup.tokenizer.encode(text, add_special_tokens=False))
    start = _find_ids(text_ids, message_ids)
    if start is None:
        return None

    before = message_ids[:start]
    after = message_ids[start + len(text_ids) :]
    files = served_tokenizer.wrapping_each_text(files_of(setup.tokenizer), before, after)
    wrapping = as_served(files, base_folder)

    other_text = "0 degrees, in a café."
    if wrapping is None or tuple(wrapping.tokenizer.encode(other_text)) != as_message(other_text):
        return None
    return wrapping._replace(template=setup.template, has_new_template=True)


def _find_ids(part: tuple[int, ...], whole: tuple[int, ...]) -> int | None:
    """Return the index at which `part` first occurs in `whole`, or None if it does not occur."""
    for start in range(len(whole)):
        if whole[start : start + len(part)] == part:
            return start
    return None


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
