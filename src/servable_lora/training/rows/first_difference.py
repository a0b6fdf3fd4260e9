"""Say where the rows first differ from the server's prompts, without giving their text away."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from servable_lora.text import common_start, count
from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows.frames import Frame, Reading

_SHOWN_TOKENS = 4


class _Place(NamedTuple):
    position: int
    trained: tuple[int, ...]
    """The row's next few tokens."""
    served: tuple[int, ...]


def in_words(readings: Sequence[Reading], setup: PromptSetup, frame: Frame | None) -> str:
    """Describe the commonest difference. The row's tokens are shown only as far as several rows share them."""
    if frame is None:
        return "The base model has no chat template."

    by_tokens = collections.defaultdict(list)
    for reading in readings:
        place = _place(reading, setup, frame)
        by_tokens[place.trained[:1], place.served[:1]].append((reading, place))
    alike = max(by_tokens.values(), key=len)
    reading, place = alike[0]

    if not place.served:
        untrained = reading.source.row.part(place.position).in_loss
        length = untrained.index(True) if True in untrained else len(untrained)
        later = count(length, "token")
        return f"The server's prompt ends after token {place.position}, and the loss begins {later} later."

    prompts = {reading.source.row.ids[: place.position + _SHOWN_TOKENS * 8] for reading, place in alike}
    is_special = set(place.trained[:1]) <= set(setup.tokenizer.all_special_ids)
    if len(prompts) < 2 and not is_special:
        return f"They first differ at token {place.position + 1}, in the text of a message."

    shown = _SHOWN_TOKENS if len(prompts) > 1 else 1
    trained = functools.reduce(common_start, [setup.decode(place.trained[:shown]) for _, place in alike])
    served = functools.reduce(common_start, [setup.decode(place.served[:shown]) for _, place in alike])
    if trained.startswith(served) or served.startswith(trained):
        trained = min(trained, served, key=len)
        return f"At token {place.position + 1}, the server makes other tokens of {trained!r} than the row has."
    return f"At token {place.position + 1}, the row has {trained!r} where the server has {served!r}."


def _place(reading: Reading, setup: PromptSetup, frame: Frame) -> _Place:
    ids = reading.source.row.ids
    prompt = reading.prompt or _nearest_prompt(reading, setup, frame)
    position = 0
    while position < min(len(ids), len(prompt)) and ids[position] == prompt[position]:
        position += 1
    shown = slice(position, position + _SHOWN_TOKENS)
    return _Place(position, ids[shown], prompt[shown])


def _nearest_prompt(reading: Reading, setup: PromptSetup, frame: Frame) -> tuple[int, ...]:
    """Return the server's prompt for a row that could not be read, with a guess at where its question ends."""
    source = reading.source
    if not source.text.startswith(frame.start):
        return setup.encode(frame.start + "…" + frame.end)

    question = (source.masked or source.text).removeprefix(frame.start)
    for mark in (*setup.tokenizer.all_special_tokens, "\n"):
        question = question.partition(mark)[0]
    return setup.encode(frame.start + question + frame.end)
