"""Changes of the server's chat template that may give the rows' prompts. The caller tries each on every row."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from servable_lora.formats.chat_templates import as_literal, with_text_changed
from servable_lora.text import common_start
from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows.frames import Frame, RowText, frame_of
from servable_lora.training.rows.shared_frame import FEWEST_PROMPTS

_SWITCH = re.compile(r"(?<![.\w])(\w+)(?: is (?:not )?(?:defined|undefined|false|true)| *\| *default)")
_GIVEN_BY_SERVER = ("messages", "tools", "documents", "add_generation_prompt")
_VALUES = (False, True, "low", "medium", "high")


class Candidate(NamedTuple):
    template: str
    reason: str
    """What the rows have that the server's template lacks, as the rest of a sentence."""
    frames: tuple[Frame, ...] | None = None
    """For a new template, its frames. A changed template is rendered to find its frame."""


def changed_templates(sources: Sequence[RowText], setup: PromptSetup) -> Iterator[Candidate]:
    """Yield small changes of the server's template. They keep its forms for tools and for several turns."""
    frame = frame_of(setup)
    if frame is None or setup.template is None:
        return

    current = Candidate(setup.template, "")
    with_bos = _with_bos_of_rows(sources, setup, frame)
    if with_bos:
        yield with_bos
        current = with_bos
    yield from _with_variables(current.template)

    starts = [current]
    start = start_of_rows(sources, frame)
    if start is not None and start != frame.start:
        changed = with_start(current.template, frame, start)
        starts.append(Candidate(changed, "have another text before the first question, such as a system prompt"))
        yield starts[-1]
    for basis, end in itertools.product(starts, _ends_of_rows(sources, frame)):
        yield Candidate(_with_end(basis.template, frame, end), "have another text before the answer")


def _with_bos_of_rows(sources: Sequence[RowText], setup: PromptSetup, frame: Frame) -> Candidate | None:
    assert setup.template is not None
    bos = setup.tokenizer.bos_token
    if not bos:
        return None

    def leading(text: str) -> int:
        return next(number for number in itertools.count() if not text.replace(" ", "").startswith(bos * (number + 1)))

    trained = max(leading(source.text[:200]) for source in sources)
    served = leading(frame.start)
    if trained == served:
        return None
    more = "more" if trained > served else "fewer"
    changed = f"{as_literal(bos * trained)} ~ whole_text.removeprefix({as_literal(bos * served)})"
    return Candidate(
        with_text_changed(setup.template, changed), f"start with {more} BOS tokens than the server's prompts"
    )


def _with_variables(template: str) -> Iterator[Candidate]:
    """Yield the template with a default for one of its variables, which a request can still override."""
    names = [name for name in dict.fromkeys(_SWITCH.findall(template)) if name not in _GIVEN_BY_SERVER]
    for name, value in itertools.product(names, _VALUES):
        default = f"{{% set {name} = {name} if {name} is defined else {json.dumps(value)} %}}"
        yield Candidate(default + template, f"were rendered with {name}={value}")


def start_of_rows(sources: Sequence[RowText], frame: Frame) -> str | None:
    """Return the text before the first question, if all rows open that turn as the frame does and share the text."""
    if not frame.opener.strip():
        return None
    texts = {source.text for source in sources if frame.opener in source.text}
    starts = {text.partition(frame.opener)[0] + frame.opener for text in texts}
    if len(starts) != 1 or len(texts) < FEWEST_PROMPTS:
        return None
    return starts.pop()


def with_start(template: str, frame: Frame, start: str) -> str:
    """Return a template that begins with `start`, unless the request has tools or another system prompt."""
    new_start = as_literal(start)
    is_usual = f"not tools and (messages[0].role != 'system' or messages[0].content | string in {new_start})"
    changed = f"{new_start} ~ whole_text.partition({as_literal(frame.opener)})[2]"
    return with_text_changed(template, f"{changed} if {is_usual} else whole_text")


def _ends_of_rows(sources: Sequence[RowText], frame: Frame) -> list[str]:
    """Return the texts with which the rows may end their prompts, where they separate turns as the frame does."""
    separator = frame.separator
    if not separator:
        return []
    masked = {source.masked for source in sources if separator in source.masked}
    masked_ends = {separator + text.rpartition(separator)[2] for text in masked}

    ends = [common_start(frame.end, frame.before_answer), separator]
    if len(masked_ends) == 1 and len(masked) >= FEWEST_PROMPTS:
        ends.insert(0, masked_ends.pop())
    return [end for end in dict.fromkeys(ends) if end != frame.end]


def _with_end(template: str, frame: Frame, end: str) -> str:
    shared = common_start(frame.end, end)
    old = as_literal(frame.end.removeprefix(shared))
    new = as_literal(end.removeprefix(shared))
    changed = f"whole_text.removesuffix({old}) ~ {new}"
    return with_text_changed(template, f"{changed} if add_generation_prompt else whole_text")
