"""Compare the sampled rows with the server's prompts, and find a template that gives them where they differ."""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from servable_lora.artifacts.run_comparisons import RowComparison
from servable_lora.formats.chat_templates import as_literal
from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows import answer_ends, first_difference, shared_frame, template_changes
from servable_lora.training.rows.batches import Row
from servable_lora.training.rows.cut_rows import as_examples
from servable_lora.training.rows.frame_template import new_templates
from servable_lora.training.rows.frames import Frame, Match, Reading, RowText, frame_of, read
from servable_lora.training.rows.shared_frame import FEWEST_PROMPTS
from servable_lora.training.rows.template_changes import Candidate

_MOST_OTHER_ROWS = 0.25
"""The share of rows that may be in another format than the server's. A repair must give all of them."""
_MATCHING = (Match.SAME, Match.MERGED)


class DataKind(NamedTuple):
    """What is known of the rows apart from their tokens."""

    generates_answers: bool = False
    """Whether the model writes the answers itself, as in GRPO. Then they may end anywhere."""
    has_whole_prompts: bool = False
    """Whether the data set has each prompt as one text."""
    has_no_system_turns: bool = False
    """Whether any system prompt in a row is known to come from the code that built it, and not from the data."""
    field_values: Sequence[str] = ()
    """Texts from the data set's own fields. No template may hold one."""
    is_readable: bool = True
    """Whether those fields could be read. A stream's cannot, and its first rows may all be about one document."""
    token_counts: Sequence[int] = ()
    """The lengths of random rows of the data set."""


class RowFindings(NamedTuple):
    comparison: RowComparison
    repair: Candidate | None = None
    end_token: int | None = None
    """The token that ends most answers."""


def compare_rows(
    rows: Sequence[Row], setup: PromptSetup, stops: Collection[int], kind: DataKind, other_templates: Sequence[str] = ()
) -> RowFindings:
    """Compare the rows with a server that has this setup, and stops at these tokens."""
    frame = frame_of(setup)
    sources = [RowText(row, setup) for row in as_examples(rows, setup, frame)]
    frames = [frame] if frame else []
    readings = [read(source, setup, frames) for source in sources]
    readings = _without_plain_text(readings, frame, stops)
    if 2 * len(readings) < len(sources):
        return RowFindings(RowComparison("same", rows=len(sources), is_plain_text=True))

    sources = [reading.source for reading in readings]
    if not kind.is_readable:
        kind = kind._replace(field_values=shared_frame.labelled_values(sources))
    repair = None
    if not _is_good_enough(readings, frame, stops):
        candidates = _candidates(sources, setup, kind, other_templates)
        repair, repaired = _first_that_gives_all(candidates, sources, setup, kind)
        if repair is None:
            return RowFindings(_without_repair(readings, setup, frame))
        readings = repaired

    if _share_system_prompt(readings) and kind.has_no_system_turns:
        current = setup.with_template(repair.template) if repair else setup
        with_default, repaired = _first_that_gives_all(_with_default_system(sources, current), sources, setup, kind)
        if with_default:
            repair = with_default
            readings = repaired

    comparison = _summary(readings, setup, frame, kind)
    if repair and repair.frames and _suit_completions_route(readings, repair.frames[0], setup, kind):
        comparison = msgspec.structs.replace(comparison, has_whole_prompts=True)
    if kind.generates_answers:
        return RowFindings(comparison, repair)
    end_token = answer_ends.end_token(readings, setup, stops)
    answers = answer_ends.count_ends(readings, stops if end_token is None else {*stops, end_token})
    if _are_cut_rows_rare(sources, kind):
        answers = msgspec.structs.replace(answers, cut=0)
    return RowFindings(msgspec.structs.replace(comparison, answers=answers), repair, end_token)


def _are_cut_rows_rare(sources: Sequence[RowText], kind: DataKind) -> bool:
    """Whether few rows of the data are as long as the sample's longest. Grouping by length puts those first."""
    longest = max(len(source.row.ids) for source in sources)
    as_long = [count for count in kind.token_counts if count >= longest]
    return 0 < len(as_long) < _MOST_OTHER_ROWS * len(kind.token_counts)


def _without_plain_text(readings: list[Reading], frame: Frame | None, stops: Collection[int]) -> list[Reading]:
    """Leave out the rows that have no prompt: they are not in the server's format, and share no other."""
    has_fixed_mask = _has_fixed_mask([reading.source.row for reading in readings], stops)

    def may_be_plain(reading: Reading) -> bool:
        source = reading.source
        if reading.match in _MATCHING or (frame and frame.shows_in(source.text)):
            return False
        return not source.masked or has_fixed_mask

    unframed = [reading.source for reading in readings if may_be_plain(reading)]
    if not unframed or shared_frame.looks_like_chat(unframed):
        return readings

    prompts = shared_frame.prompts_of(unframed)
    if has_fixed_mask and len(prompts) >= FEWEST_PROMPTS:
        shared = shared_frame.shared_frame(prompts, are_requests=True)
        if shared and not shared.end.strip():
            prompts = []
    if prompts:
        return readings
    return [reading for reading in readings if not may_be_plain(reading)]


def _has_fixed_mask(rows: Sequence[Row], stops: Collection[int]) -> bool:
    """Whether the loss begins at the same position in rows that have no end, as when a text is read in windows."""
    begins_alike = len({row.first_trained for row in rows}) == 1
    return begins_alike and len(rows) > 1 and not all(row.ids[-1] in stops for row in rows)


def _is_good_enough(readings: Sequence[Reading], frame: Frame | None, stops: Collection[int]) -> bool:
    """Whether the server's template gives most rows' prompts, or all of them as far as truncation has left them."""
    if frame is None:
        return False
    counts = collections.Counter(reading.match for reading in readings)
    if counts[Match.CUT] == len(readings):
        starts = tuple(start for start in (frame.start, frame.before_system) if start)
        return all(_is_cut_prompt(reading.source, starts, stops) for reading in readings)
    is_mostly_same = counts[Match.SAME] > counts[Match.MERGED]
    return is_mostly_same and counts[Match.DIFFERENT] <= _MOST_OTHER_ROWS * (len(readings) - counts[Match.CUT])


def _is_cut_prompt(source: RowText, starts: tuple[str, ...], stops: Collection[int]) -> bool:
    begins_right = source.text.startswith(starts) or any(start.startswith(source.text) for start in starts)
    has_end = any(token in stops for token in source.row.ids[-2:])
    return begins_right and not (source.masked or has_end)


def _candidates(
    sources: Sequence[RowText], setup: PromptSetup, kind: DataKind, other_templates: Sequence[str]
) -> Iterator[Candidate]:
    """Yield the templates to try, those that change the least first."""
    for template in other_templates:
        if template != setup.template:
            yield Candidate(template, "were rendered with another chat template")
    yield from template_changes.changed_templates(sources, setup)

    prompts = shared_frame.prompts_of(sources, kind.field_values)
    if len(prompts) >= FEWEST_PROMPTS:
        shared = shared_frame.shared_frame(prompts, are_requests=kind.has_whole_prompts)
        if shared:
            yield from new_templates(sources, shared, setup)


def _with_default_system(sources: Sequence[RowText], setup: PromptSetup) -> Iterator[Candidate]:
    frame = frame_of(setup)
    if frame and setup.template:
        start = template_changes.start_of_rows(sources, frame)
        if start:
            yield Candidate(template_changes.with_start(setup.template, frame, start), "all have one system prompt")


def _first_that_gives_all(
    candidates: Iterator[Candidate], sources: Sequence[RowText], setup: PromptSetup, kind: DataKind
) -> tuple[Candidate | None, list[Reading]]:
    """Return the first candidate that gives the prompt of every row, and how the rows read with it."""
    private = [as_literal(value)[1:-1] for value in kind.field_values if value not in (setup.template or "")]
    for candidate in candidates:
        if any(value in candidate.template for value in private):
            continue
        changed = setup.with_template(candidate.template)
        frames = candidate.frames or _frames_of(changed)
        each_reading = (read(source, changed, frames) for source in sources)
        readings = list(itertools.takewhile(lambda reading: reading.match != Match.DIFFERENT, each_reading))
        same = [reading for reading in readings if reading.match == Match.SAME]
        merged = [reading for reading in readings if reading.match == Match.MERGED]
        if len(readings) == len(sources) and len(same) > len(merged):
            return candidate, readings
    return None, []


def _frames_of(setup: PromptSetup) -> list[Frame]:
    frame = frame_of(setup)
    return [frame] if frame else []


def _suit_completions_route(readings: Sequence[Reading], frame: Frame, setup: PromptSetup, kind: DataKind) -> bool:
    """Whether a user has the whole text of a prompt, and the tokenizer makes the same ids of it with no template."""
    bos = setup.tokenizer.bos_token or ""
    has_frame = bool((frame.start.removeprefix(bos) + frame.end).strip())
    if has_frame and not kind.has_whole_prompts:
        return False

    prompts = [reading.prompt for reading in readings if reading.match == Match.SAME]
    texts = [
        setup.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) for ids in prompts
    ]
    return all(tuple(setup.tokenizer.encode(text)) == ids for text, ids in zip(texts, prompts, strict=True))


def _share_system_prompt(readings: Sequence[Reading]) -> bool:
    same = [reading for reading in readings if reading.match == Match.SAME]
    system_prompts = {reading.system for reading in same}
    return len(same) >= FEWEST_PROMPTS and len(system_prompts) == 1 and all(system_prompts)


def _share_field(readings: Sequence[Reading], setup: PromptSetup, frame: Frame | None, kind: DataKind) -> bool:
    prompts = {setup.decode(reading.prompt) for reading in readings if reading.prompt}
    if frame:
        prompts = {prompt for prompt in prompts if not frame.begins_with_tools(prompt)}
    if len(prompts) < FEWEST_PROMPTS:
        return False
    return any(all(value in prompt for prompt in prompts) for value in kind.field_values)


def _summary(readings: Sequence[Reading], setup: PromptSetup, frame: Frame | None, kind: DataKind) -> RowComparison:
    different = [reading for reading in readings if reading.match == Match.DIFFERENT]
    detail = first_difference.in_words(different, setup, frame) if different else ""
    shares_system_prompt = _share_system_prompt(readings) or _share_field(readings, setup, frame, kind)
    return RowComparison("same", detail, len(readings), len(different), shares_system_prompt=shares_system_prompt)


def _without_repair(readings: Sequence[Reading], setup: PromptSetup, frame: Frame | None) -> RowComparison:
    with_start = [reading.source for reading in readings if reading.source.row.has_its_start]
    if not with_start:
        return RowComparison("failed", "packing or truncation has cut off the start of every row", len(readings))
    texts = {source.masked or source.text for source in with_start}
    if len(texts) < FEWEST_PROMPTS:
        detail = "their format is not the server's, and one prompt alone does not show which of its text is fixed"
        return RowComparison("failed", detail, len(readings))

    others = [reading for reading in readings if reading.match != Match.SAME]
    return RowComparison("differs", first_difference.in_words(others, setup, frame), len(readings), len(others))
