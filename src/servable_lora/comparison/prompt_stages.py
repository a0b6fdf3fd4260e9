"""The first two stages: the prompt's text, and its tokens."""

import datetime
import os
from collections.abc import Sequence
from typing import NamedTuple

from servable_lora.artifacts.prompt_record import ids_digest
from servable_lora.artifacts.stages import Stage, StageName
from servable_lora.comparison.parity import PROBE_TEXT
from servable_lora.comparison.trained import TrainedPrompt, TrainedSide
from servable_lora.engines.compared_model import ComparedModel, ShownPrompt
from servable_lora.errors import HttpError, NotRunError
from servable_lora.formats.chat_templates import QUESTION
from servable_lora.formats.token_codec import TokenCodec
from servable_lora.text import common_start, count, some

_SHOWN_BEFORE = 20
_SHOWN_AFTER = 50
_SHOWN_TOKENS = 4


class _Difference(NamedTuple):
    stage: StageName
    name: str
    excerpt: str


def compare_prompts(trained: TrainedSide, other: ComparedModel) -> tuple[Stage, Stage]:
    """Return the stages `text` and `tokens`."""
    return _PromptComparison(trained, other).stages()


class _PromptComparison:
    def __init__(self, trained: TrainedSide, other: ComparedModel) -> None:
        self._trained = trained
        self._other = other
        self._codec = trained.codec
        self._shown: dict[str, ShownPrompt] = {}

    def stages(self) -> tuple[Stage, Stage]:
        if not self._trained.is_known:
            reason = "No manifest records the prompts of training."
            return Stage("text", "not-compared", reason), Stage("tokens", "not-compared", reason)

        record = self._trained.check.facts.prompt
        if record and record.text_ids and not self._has_text_ids(record.text_ids):
            detail = "Training put each text into the chat template, and the server does not do that with `input`."
            remedy = "Start the server with the --tokenizer that `servable-lora verify` prints."
            return Stage("text", "differs", detail, remedy), Stage("tokens", "not-compared", "The text differs.")

        prompts, differences = self._on_the_best_day()
        return self._text_stage(prompts, differences), self._tokens_stage(prompts, differences)

    def _has_text_ids(self, ids: tuple[int, ...]) -> bool:
        """This is for an embedding model whose written tokenizer applies the chat template."""
        theirs = self._other.tokens(QUESTION["content"], add_special_tokens=True)
        return theirs is None or tuple(theirs) == ids

    def _on_the_best_day(self) -> tuple[list[TrainedPrompt], list[_Difference]]:
        """Compare the prompts. If the template shows the date, a server in another time zone may have another one."""
        if not self._trained.check.server_needs("--chat-template"):
            return [], []

        attempts = []
        for days in (0, -1, 1):
            prompts = self._trained.prompts(datetime.date.today() + datetime.timedelta(days))
            differences = list(filter(None, map(self._difference, prompts)))
            if prompts and not differences:
                return prompts, differences
            attempts.append((prompts, differences))
            if not self._trained.shows_the_date:
                break
        return attempts[0]

    def _ask(self, prompt: TrainedPrompt) -> ShownPrompt:
        if prompt.name not in self._shown:
            try:
                self._shown[prompt.name] = self._other.prompt(prompt.chat)
            except HttpError as error:
                if not error.from_api or error.status not in (400, 500):
                    detail = f"The server answered {error.status} to a chat request."
                    raise NotRunError(detail, "Allow its chat route, and see its log.") from None
                self._shown[prompt.name] = ShownPrompt(refusal=str(error)[:200].rstrip("."))
        return self._shown[prompt.name]

    def _difference(self, prompt: TrainedPrompt) -> _Difference | None:
        shown = self._ask(prompt)
        subject = self._other.subject
        if prompt.ids is None:
            if shown.ids is not None and ids_digest(shown.ids) == prompt.digest:
                return None
            return _Difference("text", prompt.name, "")
        if shown.refusal is not None:
            return _Difference("text", prompt.name, f"The {subject} makes no prompt of it: {shown.refusal}.")
        if shown.ids is not None and tuple(shown.ids) == prompt.ids:
            return None

        text_is_known = self._codec is not None and shown.text is not None
        if self._codec and shown.text is not None:
            ours = self._without_bos(self._codec.decode(prompt.ids))
            theirs = self._without_bos(shown.text)
            as_decoded = self._without_bos(self._codec.decode(self._codec.encode(shown.text)))
            if ours not in (theirs, as_decoded):
                return _Difference("text", prompt.name, _text_excerpt(ours, theirs, subject))

        stage: StageName = "tokens" if text_is_known else "text"
        if shown.ids is not None:
            return _Difference(stage, prompt.name, _token_excerpt(prompt.ids, shown.ids, self._codec, subject))
        if shown.length not in (None, len(prompt.ids)):
            excerpt = f"It has {len(prompt.ids)} tokens in training, and {shown.length} on the {subject}."
            return _Difference(stage, prompt.name, excerpt)
        return None

    def _without_bos(self, text: str) -> str:
        """Whether there is a BOS, or two, is a question for the stage `tokens`."""
        bos = self._trained.special_tokens.get("bos_token")
        while bos and text.startswith(bos):
            text = text.removeprefix(bos)
        return text

    def _text_stage(self, prompts: list[TrainedPrompt], differences: list[_Difference]) -> Stage:
        subject = self._other.subject
        own = [difference for difference in differences if difference.stage == "text"]
        if own:
            return self._differs("text", f"The {subject} makes another prompt than training did", own)
        if not prompts and self._trained.codec:
            return Stage("text", "not-compared", "Training used no chat template.")
        if not prompts:
            return Stage("text", "not-compared", "No file on this machine has the template and tokenizer of training.")

        shown = [self._ask(prompt) for prompt in prompts]
        if all(one.text is not None or one.ids is not None for one in shown):
            return Stage("text", "same", f"In {count(len(prompts), 'conversation')}.")
        if all(one.length is not None for one in shown):
            return Stage("text", "not-compared", f"The {subject} shows only its prompts' lengths, which are right.")
        return Stage("text", "not-compared", f"The {subject} does not show its prompts.")

    def _tokens_stage(self, prompts: list[TrainedPrompt], differences: list[_Difference]) -> Stage:
        own = [difference for difference in differences if difference.stage == "tokens"]
        has_same_prompts = not differences and any(self._ask(prompt).ids is not None for prompt in prompts)
        has_same_text = False
        if not own and self._codec and (self._trained.reference.is_thorough or differences):
            ids = self._other.tokens(PROBE_TEXT)
            has_same_text = ids is not None
            if ids is not None and not self._is_fixed_text(ids, self._codec):
                excerpt = _token_excerpt(self._codec.encode(PROBE_TEXT), ids, self._codec, self._other.subject)
                own.append(_Difference("tokens", "a fixed text", excerpt))

        if own:
            return self._differs("tokens", f"The {self._other.subject} makes other token ids of the same text", own)
        if has_same_prompts:
            return Stage("tokens", "same")
        if has_same_text:
            return Stage("tokens", "same", "In a fixed text.")
        return Stage("tokens", "not-compared", "The token ids of one and the same text are not known for both sides.")

    def _is_fixed_text(self, ids: Sequence[int], codec: TokenCodec) -> bool:
        """transformers may split a text otherwise than its tokenizer.json does, and then the probe shows how."""
        probe = self._trained.check.facts.probe
        if probe:
            without_first = probe.token_ids[1:]  # it may be a BOS
            for recorded in (probe.token_ids, without_first):
                if tuple(ids[: len(recorded)]) == recorded:
                    return True
        return list(ids) == codec.encode(PROBE_TEXT)

    def _differs(self, stage: StageName, what: str, differences: list[_Difference]) -> Stage:
        names = some([difference.name for difference in differences])
        detail = f"{what}, for {names}. {differences[0].excerpt}".rstrip()
        return Stage(stage, "differs", detail, self._other.remedies.get(stage, ""))


def _text_excerpt(ours: str, theirs: str, subject: str) -> str:
    start = len(common_start(ours, theirs))
    place = "At the start"
    if start:
        place = f"After {ours[max(start - _SHOWN_BEFORE, 0) : start]!r}"
    return f"{place}, training has {_next_text(ours, start)} and the {subject} has {_next_text(theirs, start)}."


def _next_text(text: str, start: int) -> str:
    rest = text[start : start + _SHOWN_AFTER]
    return repr(rest) if rest else "nothing more"


def _token_excerpt(ours: Sequence[int], theirs: Sequence[int], codec: TokenCodec | None, subject: str) -> str:
    start = len(os.path.commonprefix([list(ours), list(theirs)]))  # noqa: RUF071 - these are not paths
    our_tokens = _next_tokens(ours, start, codec)
    their_tokens = _next_tokens(theirs, start, codec)
    return f"From token {start + 1}, training has {our_tokens} and the {subject} has {their_tokens}."


def _next_tokens(ids: Sequence[int], start: int, codec: TokenCodec | None) -> str:
    """Return the ids, and what they mean to the trained model."""
    words = []
    for token_id in ids[start : start + _SHOWN_TOKENS]:
        if codec and 0 <= token_id < 2**32:
            words.append(f"{token_id} {codec.decode([token_id])!r}")
        else:
            words.append(str(token_id))
    return f"[{', '.join(words)}]"
