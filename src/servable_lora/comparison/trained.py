"""The trained model's side of a comparison: its prompts, its sampling settings and its stop token."""

import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.evidence import Reference
from servable_lora.artifacts.prompt_record import SERVING_FOLDER, Prompt
from servable_lora.errors import UsageError
from servable_lora.formats import chat_templates
from servable_lora.formats.chat_templates import CONVERSATIONS, PLAIN, Chat
from servable_lora.formats.small_files import read_optional
from servable_lora.formats.token_codec import TokenCodec, read_codec
from servable_lora.formats.tokenizer_files import Tokenizer, read_tokenizer
from servable_lora.rules import Check
from servable_lora.text import some

_USUAL = (*PLAIN, "a system turn")


class TrainedPrompt(NamedTuple):
    name: str
    chat: Chat
    ids: tuple[int, ...] | None = None
    digest: str | None = None
    """In place of `ids`, for the callback's own `chats`. No message may show their text: a manifest would keep it."""


class TrainedSide:
    """Reads what the record of training does not hold from the files beside the adapter, or from the base model's."""

    def __init__(self, check: Check, reference: Reference) -> None:
        self.check = check
        self.reference = reference
        self._record = check.facts.prompt
        self._written = check.folder / SERVING_FOLDER
        self._base: Path | None = None
        if check.base:
            self._base = local_folder(check.base.id, check.base.revision)

    @property
    def is_known(self) -> bool:
        """Whether to go by its prompts and its stop token.

        Without a record, the files show only what a notebook would use. That is enough if the user asks for it.
        """
        return self._record is not None or self.reference.is_thorough

    @cached_property
    def _folders(self) -> list[Path]:
        """The folders that may have the tokenizer, the one that decides first."""
        folders = [self.check.folder, self._base]
        if self._record and "--tokenizer" in self._record.flags:
            folders = [self._written]
        return [folder for folder in folders if folder]

    @cached_property
    def codec(self) -> TokenCodec | None:
        return next(filter(None, map(read_codec, self._folders)), None)

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return next(filter(None, map(read_tokenizer, self._folders)), None)

    @property
    def special_tokens(self) -> dict[str, str]:
        return self._tokenizer.special_tokens if self._tokenizer else {}

    @cached_property
    def template(self) -> str | None:
        record = self._record
        folders = [self.check.folder, self._base]
        if record and "--chat-template" in record.flags:
            folders = [self._written]
        elif record and not record.saved_template_agrees:
            folders = [self._base] if record.base_template_agrees else []

        for folder in filter(None, folders):
            tokenizer = read_tokenizer(folder)
            if tokenizer and tokenizer.template:
                return tokenizer.template
        return None

    @property
    def has_chats(self) -> bool:
        """Whether the model can be given conversations, and not only plain text."""
        return self.check.server_needs("--chat-template") and self.template is not None

    @property
    def shows_the_date(self) -> bool:
        if self._record:
            return self._record.date is not None
        return "strftime_now" in (self.template or "")

    def prompts(self, day: datetime.date) -> list[TrainedPrompt]:
        """Return the conversations that training had, and the user's own, each with training's prompt on that day."""
        record = self._record
        if record and record.date in (None, str(day)):
            prompts = self._recorded_prompts(record)
        else:
            names = [name for name in CONVERSATIONS if self._was_trained_on(name)]
            prompts = self._rendered({name: CONVERSATIONS[name] for name in names}, day)
        return prompts + self._own_prompts(day)

    def _own_prompts(self, day: datetime.date) -> list[TrainedPrompt]:
        chats = {f"{own.place} of your chats": own.chat for own in self.reference.chats}
        prompts = self._rendered(chats, day)
        rendered = {prompt.name for prompt in prompts}
        refused = [name for name in chats if name not in rendered]
        if refused and self.template and self.codec:
            raise UsageError(f"The chat template of training refuses {some(refused)}. Change that, or leave it out.")
        return prompts

    def prompt_ids(self) -> list[list[int]] | None:
        """Return the trained model's token ids for each of the user's chats, or None if they are not known."""
        if self.codec is None:
            return None
        if not self.has_chats:
            return [self.codec.encode(own.question, add_special_tokens=True) for own in self.reference.chats]
        return [list(prompt.ids or ()) for prompt in self._own_prompts(datetime.date.today())]

    def _was_trained_on(self, name: str) -> bool:
        record = self._record
        if record is None:
            return name in _USUAL
        if name in record.unmatched:
            return bool(record.data_has(name))
        is_for_this_engine = not self.reference.is_thorough  # the printed command is claimed to render them all
        return is_for_this_engine or name in _USUAL or record.data_has(name) is not False

    def _recorded_prompts(self, record: Prompt) -> list[TrainedPrompt]:
        prompts = []
        for (name, chat), ids in zip(CONVERSATIONS.items(), record.token_ids, strict=False):
            if ids and self._was_trained_on(name):
                prompts.append(TrainedPrompt(name, chat, ids))
        for number, (chat, digest) in enumerate(zip(self.check.facts.chats, record.chats_sha256, strict=False)):
            name = f"chats[{number}]"
            if digest and self._was_trained_on(name):
                prompts.append(TrainedPrompt(name, chat, digest=digest))
        return prompts

    def _rendered(self, chats: dict[str, Chat], day: datetime.date) -> list[TrainedPrompt]:
        if not chats or self.template is None or self.codec is None:
            return []
        texts = chat_templates.render(self.template, self.special_tokens, list(chats.values()), str(day))
        prompts = []
        for (name, chat), text in zip(chats.items(), texts, strict=True):
            if text:
                prompts.append(TrainedPrompt(name, chat, tuple(self.codec.encode(text))))
        return prompts

    @cached_property
    def generation_config(self) -> dict[str, Any] | None:
        """None if the base model's files are not on this machine, and the adapter has none of its own."""
        trained_on = self.check.facts.recorded_base  # `check.base` may be the server's
        base = local_folder(trained_on.id, trained_on.revision) if trained_on else None
        base = base or self._base
        for folder in (self._written, self.check.folder, base):
            config = read_optional(folder / "generation_config.json") if folder else None
            if config:
                return config
        if base:
            return {}
        return None

    @property
    def stop_token(self) -> str | None:
        if self._record and "--generation-config" in self._record.flags:
            return self._record.stop_token
        if self._record:
            return self._record.trained_stop_token
        return self._token_after_an_answer() or self.special_tokens.get("eos_token")

    def _token_after_an_answer(self) -> str | None:
        if self.template is None or self._tokenizer is None:
            return None
        variables = {**self.special_tokens, "add_generation_prompt": False}
        answered = {"messages": [chat_templates.QUESTION, chat_templates.ANSWER]}
        (text,) = chat_templates.render(self.template, variables, [answered])
        ending = (text or "").partition(chat_templates.ANSWER["content"])[2].lstrip()
        tokens = [token for token in self._tokenizer.added_tokens if token.strip() and ending.startswith(token)]
        return max(tokens, key=len, default=None)

    @property
    def stop_token_id(self) -> int | None:
        if self.codec:
            return self.codec.ids.get(self.stop_token or "")
        return self._record.stop_token_id if self._record else None
