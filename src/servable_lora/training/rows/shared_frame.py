"""Find the fixed text that all rows have around their questions, such as Alpaca's `### Instruction:`.

The shared text is cut back to a line break or a label, so that words which the questions happen to share stay out.
"""

import collections
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from servable_lora.text import common_end, common_start
from servable_lora.training.data_turns import SHORTEST_VALUE
from servable_lora.training.rows.frames import RowText

FEWEST_PROMPTS = 2
_SEARCHED_CHARACTERS = 4000
_LONGEST_LABEL = 200

_MOST_LABELS = 4
_LONGEST_UNKNOWN_LABEL = 30

_MARK = r"[:\uff1a\]>}#|=*~]"
_SPACE_OR_QUOTE = r"""\s*['"]?"""
_PART_OF_START = re.compile(rf".*?(?:\n\s*|{_MARK}+{_SPACE_OR_QUOTE}|[.!?] \s*|-+\s+|[<\[]+(?![<\[\w|/]))", re.DOTALL)
"""A line, a label or a sentence, with the spaces after it."""
_LABEL = re.compile(rf".*{_MARK}(?:(?<=>)\w+\n)?{_SPACE_OR_QUOTE}|\n\s*\w[^\n]+\n\s*", re.DOTALL)
"""A text up to its last mark, or a whole line. After a special token, the name of a role may follow."""
_BEGINS_END = re.compile(r"""\n|\s?[\[<#=|~*{>]|\s-+>| (?=[A-Z])| \w+:|['"](?=[,}])|\s$""")
_ANSWER_LABEL = re.compile(
    r"(?:(?:\b|(?<=_))(?i:response|answer|assistant|output|completion|reply|bot|gpt|model|ai)|\bA(?=:)|/INST)"
    rf"(?:\b|(?=_))(?:[^\n]{{0,24}}?[:\uff1a\]>])?{_SPACE_OR_QUOTE}"
)
_QUESTION_LABEL = re.compile(r"(?i)user|human|question|instruction|query")
_INPUT_WORDS = (
    r"input|context|passage|document|question|query|user|human|instruction|option|choice|schema|table|text|sys"
    r"|prompt|task|hint|premise|hypothesis|sentence|\bQ:"
)
_INPUT_LABEL = re.compile(_INPUT_WORDS, re.IGNORECASE)
_FIELD_LABEL = re.compile(rf"(?m)(?:^|(?<=>))[^\w\n]*(?i:{_INPUT_WORDS})[\w ]{{0,20}}\|?[:\uff1a\]>]+")
_PLAIN_ANSWER_LABEL = re.compile(r"(?i)(?:#+ ?|\n|<\|?)(?:response|assistant)(?::|\|?>)|\[/INST\]")


class SharedFrame(NamedTuple):
    start: str
    end: str
    inner: tuple[str, ...] = ()
    """The labels of further fields that every question has, such as `### Input:`."""
    optional_field: str = ""
    """The last of those labels, if some rows leave its field empty."""
    other_start: str | None = None
    """If only some rows have the further fields, the start of those that lack them."""

    @property
    def question_label(self) -> str:
        """The label of the question's field, if a system prompt or a context comes before that."""
        if self.inner and self.other_start is None and _QUESTION_LABEL.search(self.inner[0]):
            return self.inner[0]
        return ""


def looks_like_chat(sources: Sequence[RowText]) -> bool:
    """Whether most rows have a well-known label before an answer, even if they share no frame."""
    labelled = [source for source in sources if _PLAIN_ANSWER_LABEL.search(source.text)]
    return 2 * len(labelled) > len(sources)


def prompts_of(sources: Sequence[RowText], field_values: Sequence[str] = ()) -> list[str]:
    """Return the distinct prompts. Where the whole row is in the loss, a label that all rows have ends the prompt.

    A value of the data set's own fields is no part of the frame, even if all rows have it. Another text stands for it.
    """
    usable = _least_damaged(sources)
    are_masked = all(source.masked for source in usable)
    texts = list(dict.fromkeys(source.masked if are_masked else source.text for source in usable))
    for value in field_values:
        if all(value in text for text in texts):
            texts = [text.replace(value, f"{number}x{number}") for number, text in enumerate(texts)]
    if are_masked:
        return texts

    separator = _separator(texts) if len(texts) >= FEWEST_PROMPTS else None
    if separator is None:
        return []
    start = _shared_start(texts)
    return list(dict.fromkeys(text[: text.index(separator, len(start)) + len(separator)] for text in texts))


def labelled_values(sources: Sequence[RowText]) -> list[str]:
    """Return the texts that all rows begin with after a label, such as one document after `### Context:`."""
    texts = [source.masked or source.text for source in _least_damaged(sources)]
    if len(set(texts)) < FEWEST_PROMPTS:
        return []
    _, *values = _FIELD_LABEL.split(_shared_start(texts))
    return [value.strip() for value in values if len(value.strip()) >= SHORTEST_VALUE]


def _least_damaged(sources: Sequence[RowText]) -> list[RowText]:
    """Return the rows that are whole if there are enough, and never those that may have lost their start."""
    whole = [source for source in sources if not source.row.may_be_cut]
    with_start = [source for source in sources if source.row.has_its_start]
    with_answer = [source for source in with_start if source.masked or _PLAIN_ANSWER_LABEL.search(source.text)]
    for choice in (whole, with_answer):
        if len({source.masked or source.text for source in choice}) >= FEWEST_PROMPTS:
            return choice
    return with_start


def shared_frame(prompts: Sequence[str], *, are_requests: bool) -> SharedFrame | None:
    """Return the frame of these prompts, or None if they are in several formats.

    `are_requests` says that the data set has each prompt as one text, which is then also what a request would send.
    """
    frame = _one_frame(prompts)
    questions = _questions(prompts, frame.start, frame.end)
    if are_requests:
        return frame
    if _have_own_frames(questions, frame.start):
        return _with_two_starts(prompts)
    if _ends_inside_answer(frame):
        return None
    return frame


def endings_of(start: str) -> list[str]:
    """Return the start, and its last few lines or labels, which a user's question may already begin with."""
    parts = _PART_OF_START.findall(start)
    endings = ["".join(parts[-number:]) for number in (3, 2, 1)]
    return list(dict.fromkeys([start, *(ending for ending in endings if re.search(r"\w", ending))]))


def _ends_inside_answer(frame: SharedFrame) -> bool:
    """Whether the last shared label is not the end of the prompts, because the loss begins somewhere after it."""
    if not frame.inner:
        return False
    return not frame.end.strip() or bool(_ANSWER_LABEL.search(frame.inner[-1]) and not _ANSWER_LABEL.search(frame.end))


def _one_frame(prompts: Sequence[str]) -> SharedFrame:
    start = _shared_start(prompts)
    shared_end = functools.reduce(common_end, [prompt.removeprefix(start) for prompt in prompts])
    boundary = _BEGINS_END.search(shared_end)
    end = shared_end[boundary.start() :] if boundary else ""

    questions = _questions(prompts, start, end)
    if end.strip():
        questions = [question.partition(end)[0] for question in questions]  # the first of several turns
    inner = _shared_labels(questions)
    is_optional = bool(inner) and any(question.endswith(inner[-1]) for question in questions)
    return SharedFrame(start, end, tuple(inner), inner[-1] if is_optional else "")


def _shared_start(texts: Sequence[str]) -> str:
    shared = functools.reduce(common_start, texts)
    return "".join(_PART_OF_START.findall(shared))


def _questions(prompts: Sequence[str], start: str, end: str) -> list[str]:
    return [prompt.removeprefix(start).removesuffix(end) for prompt in prompts]


def _have_own_frames(questions: Sequence[str], start: str) -> bool:
    """Whether the prompts share no label at their start, while most of them do with some of the others."""
    if re.search(r"\w", re.sub(r"^<[^<>\s]+>", "", start)):  # more than a BOS
        return False
    first_parts = [_first_part(question) for question in questions]
    counts = collections.Counter(first_parts)
    repeated = [part for part in first_parts if part and counts[part] > 1]
    return 2 * len(repeated) > len(questions)


def _first_part(text: str) -> str:
    part = _PART_OF_START.match(text)
    return part[0] if part else ""


def _with_two_starts(prompts: Sequence[str]) -> SharedFrame | None:
    """Return a frame like the original Alpaca's, which starts with another sentence if the row has an input."""
    groups = collections.defaultdict(list)
    start = _shared_start(prompts)
    for prompt in prompts:
        groups[_first_part(prompt.removeprefix(start))].append(prompt)
    if len(groups) != 2 or any(len(group) < FEWEST_PROMPTS for group in groups.values()):
        return None

    short, long = sorted(map(_one_frame, groups.values()), key=lambda frame: len(frame.inner))
    if short.end != long.end or short.inner or not long.inner:
        return None
    return long._replace(optional_field="", other_start=short.start)


def _separator(texts: Sequence[str]) -> str | None:
    """Return the label that stands before the answer in all of these whole rows.

    That is the first one that opens no further input. So a reasoning before the final answer belongs to the answer.
    """
    start = _shared_start(texts)
    labels = _shared_labels([text.removeprefix(start) for text in texts])
    has_named_answer = any(_ANSWER_LABEL.search(label) for label in labels)
    if len(labels) > _MOST_LABELS and not has_named_answer:  # documents with the same boilerplate
        return None

    for label in labels:
        named = _ANSWER_LABEL.search(label)
        if named:
            return label[: named.end()]
        has_name = re.match(r"\s*\n\W*\w|<", label)
        if (has_name or not has_named_answer) and _may_open_answer(label, labels, texts):
            return label
    return None


def _may_open_answer(label: str, labels: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether a label without a telling name is short, occurs once in each row, and always has a text after it."""
    if len(label.strip()) > _LONGEST_UNKNOWN_LABEL or (label != labels[-1] and _INPUT_LABEL.search(label)):
        return False
    if re.search(r"\n[ \t]+\S", label):  # an indented line of a program
        return False
    for text in texts:
        following = text.partition(label)[2]
        if text.count(label) != 1 or not following.strip() or following.startswith(tuple(labels)):
            return False
    return True


def _shared_labels(texts: Sequence[str]) -> list[str]:
    """Return the labels that all of these texts have, in their order."""
    shortest = min(texts, key=len)[:_SEARCHED_CHARACTERS]
    labels = []
    position = 0
    while boundary := _BEGINS_END.search(shortest, position):
        begin = boundary.start()
        end = begin
        while end < min(len(shortest), begin + _LONGEST_LABEL):
            if not all(shortest[begin : end + 1] in text for text in texts):
                break
            end += 1

        label = _LABEL.match(shortest[begin:end])
        if label and len(label[0].strip()) > 1:
            labels.append(label[0])
        position = max(end, begin + 1)
    return labels
