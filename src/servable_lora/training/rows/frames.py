"""Read a training row back into its turns, and ask whether the server gives its token ids for those turns."""

import bisect
import enum
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from servable_lora.formats.chat_templates import CONVERSATIONS, WITH_TOOLS
from servable_lora.text import common_end, common_start
from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows.batches import Row

Message = dict[str, Any]

_SYSTEM = {"role": "system", "content": "Qzsys"}
_QUESTION = {"role": "user", "content": "Qzask"}
_ANSWER = {"role": "assistant", "content": "Qzsay"}
_WITH_IMAGE = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Qzask"}]}
_OTHER_ROLES = re.compile(r"(?i)tool|function|observation|ipython|environment|system|developer|assistant|model")
"""A turn of one of these kinds is not read back, so a template's own way to write it cannot be told from another."""


class RowText:
    """A row with its text, which is decoded once."""

    def __init__(self, row: Row, setup: PromptSetup) -> None:
        self.row = row
        self.text = setup.decode(row.ids)
        self.masked = ""
        """The text before the first trained token, if the prompt is not in the loss."""
        if row.has_masked_prompt:
            self.masked = setup.decode(row.ids[: row.first_trained])


class Frame(NamedTuple):
    """The fixed text that a chat template puts around the messages."""

    start: str
    """Before the first question."""
    end: str
    """After the last question."""
    before_answer: str = ""
    """Between a question and an earlier answer."""
    after_answer: str = ""
    before_question: str = ""
    """Between an answer and the next question."""
    before_system: str | None = None
    after_system: str = ""
    other_starts: tuple[str, ...] = ()
    """How prompts with tools or an image begin. Those cannot be read back into their turns."""

    @property
    def opener(self) -> str:
        """The text that opens each of the user's turns, such as `<|im_start|>user` and a line break."""
        turn_start = self.before_question.removeprefix(common_start(self.before_question, self.after_answer))
        return common_end(self.start, turn_start)

    @property
    def separator(self) -> str:
        """The text that follows every question."""
        return common_start(self.end, self.before_answer).rstrip()

    @property
    def turn_marks(self) -> list[str]:
        """The texts that end an answer or open a question."""
        marks = [self.after_answer.strip(), self.opener.strip()]
        return [mark for mark in marks if len(mark) > 1]

    def begins_with_tools(self, text: str) -> bool:
        """Whether the system turn of this prompt is the template's own text for tools."""
        return any(text.startswith(start) and len(start) > len(self.before_system or "") for start in self.other_starts)

    def shows_in(self, text: str) -> bool:
        return any(len(mark.strip()) > 1 and mark in text for mark in (self.opener, self.separator))


def frame_of(setup: PromptSetup) -> Frame | None:
    """Return the frame of the setup's template, or None if it does not render even one question."""
    around_question = _between(setup, [_QUESTION])
    if around_question is None:
        return None
    frame = Frame(start=around_question[0], end=around_question[1])

    two_turns = _between(setup, [_QUESTION, _ANSWER, _QUESTION])
    answered = _between(setup, [_QUESTION, _ANSWER])
    if two_turns and answered:
        frame = frame._replace(before_answer=two_turns[1], before_question=two_turns[2], after_answer=answered[-1])

    with_system = _between(setup, [_SYSTEM, _QUESTION])
    if with_system and with_system[0] != frame.start:  # or it cannot be told from the start of a question
        frame = frame._replace(before_system=with_system[0], after_system=with_system[1])
    return frame._replace(other_starts=_other_starts(setup, frame))


def _between(setup: PromptSetup, messages: list[Message]) -> list[str] | None:
    """Return the texts before, between and after the messages, as they are when decoded from token ids."""
    rest = _prompt_text(setup, messages)
    texts = []
    for message in messages:
        before, content, rest = rest.partition(message["content"])
        if not content:
            return None
        texts.append(before)
    return [*texts, rest]


def _prompt_text(setup: PromptSetup, messages: list[Message], tools: object = None) -> str:
    return setup.decode(setup.render({"messages": messages, "tools": tools}) or ())


def _other_starts(setup: PromptSetup, frame: Frame) -> tuple[str, ...]:
    starts = []
    some_tools = CONVERSATIONS[WITH_TOOLS[0]]["tools"]
    for messages in ([_QUESTION], [_SYSTEM, _QUESTION]):
        with_tools = _prompt_text(setup, messages, some_tools)
        if with_tools != _prompt_text(setup, messages):
            before_values = with_tools.partition("Qz")[0].partition("{")[0]
            starts.append(before_values.partition(some_tools[0]["function"]["name"])[0])

    with_image = _prompt_text(setup, [_WITH_IMAGE])
    if with_image and "'image'" not in with_image:  # a template for text alone prints the list
        starts.append(common_start(with_image, frame.start))
    return tuple(start for start in starts if start)


class Match(enum.Enum):
    SAME = enum.auto()
    MERGED = enum.auto()
    """The text is the same, but the prompt's last token has merged with the start of this answer."""
    CUT = enum.auto()
    """Truncation has removed a part of the prompt."""
    DIFFERENT = enum.auto()


class Reading(NamedTuple):
    """One row, set beside the server's prompt for the same turns."""

    source: RowText
    match: Match
    prompt: tuple[int, ...] = ()
    """The server's token ids. Empty if the row could not be read into turns."""
    system: str | None = None


def read(source: RowText, setup: PromptSetup, frames: Sequence[Frame]) -> Reading:
    """Return the best of the ways in which the row can be read with these frames."""
    readings = [_read_with(source, setup, frame) for frame in frames]
    if not readings:
        return Reading(source, Match.DIFFERENT)
    return min(readings, key=lambda reading: reading.match.value)


def _read_with(source: RowText, setup: PromptSetup, frame: Frame) -> Reading:
    text = _prompt_in(source, frame)
    reading = Reading(source, Match.CUT if source.row.may_be_cut else Match.DIFFERENT)
    if text is None:
        return reading

    messages = _turns(text.removesuffix(frame.end), frame)
    for message in messages or ():
        answer = _answer_with_a_further_turn(message, frame)
        if answer:
            return Reading(source, Match.DIFFERENT, _up_to_next_question(text, answer, setup, frame))
    if messages:
        prompt = setup.render({"messages": messages}) or ()
        system = None
        if messages[0]["role"] == "system" and not frame.begins_with_tools(text):
            system = messages[0]["content"]
        reading = Reading(source, _match(source, prompt, setup), prompt, system)
    elif text.startswith(frame.other_starts):
        prompt = _ids_up_to(source.row, len(text), setup)
        if setup.encode(text) == prompt or setup.needs_own_tokenizer:
            reading = Reading(source, _match(source, prompt, setup), prompt)
    return reading


def _prompt_in(source: RowText, frame: Frame) -> str | None:
    """Return the row's text up to the first answer that is in the loss, or None if the frame's end is not there."""
    earliest = max(len(source.masked) - len(frame.end), 0)
    position = source.text.find(frame.end, earliest)
    if position < 0:
        position = source.masked.rfind(frame.end)
    if position < 0:
        return None
    return source.text[: position + len(frame.end)]


def _turns(text: str, frame: Frame) -> list[Message] | None:
    """Return the messages in a prompt without its end. A turn of another kind, such as a tool's, stays in a message."""
    messages = []
    if text.startswith(frame.start):
        rest = text.removeprefix(frame.start)
    elif frame.before_system is not None and text.startswith(frame.before_system) and frame.after_system in text:
        system, _, rest = text.removeprefix(frame.before_system).partition(frame.after_system)
        messages.append({"role": "system", "content": system})
    else:
        return None

    while frame.before_answer.strip() and frame.before_question.strip():
        question, _, after_question = rest.partition(frame.before_answer)
        answer, has_next_turn, after_answer = after_question.partition(frame.before_question)
        if not has_next_turn:
            break
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rest = after_answer
    return [*messages, {"role": "user", "content": rest}]


def _answer_with_a_further_turn(message: Message, frame: Frame) -> str | None:
    """Return an earlier answer in this message, if the next turn is not joined to it as the template does that."""
    answer: str = ""
    if message["role"] == "assistant":
        answer = message["content"]
    elif message["role"] == "user" and frame.before_answer.strip():
        answer = message["content"].partition(frame.before_answer)[2]

    has_further_turn = any(mark in answer for mark in frame.turn_marks)
    if has_further_turn and not _OTHER_ROLES.search(answer):
        return answer
    return None


def _up_to_next_question(text: str, answer: str, setup: PromptSetup, frame: Frame) -> tuple[int, ...]:
    """Return the server's prompt as far as the question that follows this answer."""
    start = text.index(answer)
    length = min(answer.index(mark) for mark in frame.turn_marks if mark in answer)
    return setup.encode(text[: start + length] + frame.before_question)


def _match(source: RowText, prompt: tuple[int, ...], setup: PromptSetup) -> Match:
    row = source.row
    if not prompt:
        return Match.DIFFERENT
    if row.ids == prompt:
        return Match.CUT if row.may_be_cut else Match.DIFFERENT
    if row.ids[: len(prompt)] == prompt:
        return Match.SAME if row.in_loss[len(prompt)] else Match.DIFFERENT

    differs_only_at_end = row.ids[: len(prompt) - 1] == prompt[:-1]
    if differs_only_at_end and source.text.startswith(setup.decode(prompt)):
        return Match.MERGED
    return Match.DIFFERENT


def _ids_up_to(row: Row, characters: int, setup: PromptSetup) -> tuple[int, ...]:
    """Return the row's first tokens, as many as make up a text of this length."""

    def text_length(tokens: int) -> int:
        return len(setup.decode(row.ids[:tokens]))

    return row.ids[: bisect.bisect_left(range(len(row.ids)), characters, key=text_length)]
