"""Write a chat template from the frame that the sampled rows share."""

import re
from collections.abc import Callable, Iterator, Sequence

from servable_lora.formats.chat_templates import as_literal
from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows import shared_frame
from servable_lora.training.rows.frames import Frame, RowText
from servable_lora.training.rows.shared_frame import SharedFrame
from servable_lora.training.rows.template_changes import Candidate

_TEMPLATE = """\
{{#- The text around a question is that of the training rows. A question that has it already does not get it twice. #}}
{{%- set system = messages[0].content if messages[0].role == 'system' else '' %}}
{{%- for message in messages if message.role != 'system' %}}
{{%- if message.role == 'user' %}}
{{%- set question = {question} %}}
{{%- if loop.first and system not in {fixed_text} %}}
{{%- set question = system ~ {after_system} ~ question %}}
{{%- elif loop.first and {question_label} not in question %}}
{{%- set question = {question_label} ~ question %}}
{{%- endif %}}
{{%- if {optional_field} not in question %}}
{{%- set question = question ~ {optional_field} %}}
{{%- endif %}}
{{{{- ({start} if loop.first else {before_question}) ~ question ~ {end} }}}}
{{%- elif message.role == 'assistant' and not message.tool_calls %}}
{{{{- {space} ~ message.content.removeprefix({space}) ~ ({after_answer} if loop.last else '') }}}}
{{%- else %}}
{{{{- raise_exception('Training had no form for such a conversation.') }}}}
{{%- endif %}}
{{%- endfor %}}
"""


def new_templates(sources: Sequence[RowText], shared: SharedFrame, setup: PromptSetup) -> Iterator[Candidate]:
    """Yield templates that hold nothing but the rows' shared frame."""
    # A space at the end of a prompt usually belongs to the answer's first token.
    for end in dict.fromkeys([shared.end, shared.end.rstrip(" "), shared.end.rstrip()]):
        frame = _frame_of_turns(sources, shared, end, setup)
        frames = [frame]
        if shared.other_start is not None:
            frames.append(frame._replace(start=shared.other_start))

        # Some tokenizers put a space after a special token, and decode it although the text had none.
        for as_text in (as_literal, lambda text: as_literal(_without_added_spaces(text, setup))):
            template = _TEMPLATE.format(**_values(shared, frame, setup.tokenizer.bos_token or "", as_text))
            yield Candidate(template, "have a format of their own", tuple(frames))


def _frame_of_turns(sources: Sequence[RowText], shared: SharedFrame, end: str, setup: PromptSetup) -> Frame:
    """Add how the turns follow each other: as in a row that has several, or else in the usual way."""
    answers = [source.text.partition(shared.end)[2] for source in sources if shared.end.strip()]
    before_answer = shared.end
    if answers and all(answer.startswith(" ") for answer in answers):
        before_answer += " "

    eos = setup.tokenizer.eos_token or ""
    bos = setup.tokenizer.bos_token or ""
    last_line = re.search(r"[^\n]*\w[^\n]*\s*$", shared.start.removeprefix(bos))
    opener = last_line[0] if last_line else ""

    leading_space = shared.end.removesuffix(shared.end.lstrip())
    before_question = eos + leading_space + opener
    between_turns = re.compile(rf"(?:\s|<[^<>\s]+>)*{re.escape(opener)}")
    for answer in answers:
        seen = between_turns.search(answer) if opener and shared.end in answer else None
        if seen:
            before_question = seen[0]
            break
    return Frame(shared.start, end, before_answer, eos, before_question)


def _without_added_spaces(text: str, setup: PromptSetup) -> str:
    for token in setup.tokenizer.all_special_tokens:
        text = text.replace(f"{token} ", token)
    return text


def _values(shared: SharedFrame, frame: Frame, bos: str, as_text: Callable[[str], str]) -> dict[str, str]:
    """Return the Jinja expressions that `_TEMPLATE` needs."""
    question = "message.content"
    for start in (shared.start, shared.other_start or ""):
        for ending in filter(None, shared_frame.endings_of(start.removeprefix(bos))):
            question += f".removeprefix({as_literal(ending)})"
    if shared.end.strip():
        question += f".removesuffix({as_literal(shared.end)}).removesuffix({as_literal(shared.end.rstrip())})"

    start = as_text(shared.start)
    if shared.other_start is not None:
        start = f"({start} if {as_literal(shared.inner[-1])} in question else {as_text(shared.other_start)})"
    return {
        "start": start,
        "question": question,
        "after_system": as_literal(shared.inner[0] if shared.inner else "\n\n"),
        "question_label": as_literal(shared.question_label),
        "optional_field": as_literal(shared.optional_field),
        "end": as_text(frame.end),
        "space": as_literal(frame.before_answer.removeprefix(frame.end)),
        "before_question": as_text(frame.before_question),
        "after_answer": as_text(frame.after_answer),
        "fixed_text": as_literal(shared.start),
    }
