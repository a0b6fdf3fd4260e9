"""Find how the sampled answers end."""

import collections
from collections.abc import Collection, Sequence

from servable_lora.artifacts.run_comparisons import AnswerEnds
from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows.batches import Row
from servable_lora.training.rows.frames import Match, Reading


def end_token(readings: Sequence[Reading], setup: PromptSetup, stops: Collection[int]) -> int | None:
    """Return the token that ends most answers: the first at which the server stops, or else a last special one."""
    answers = [_answer(reading) for reading in readings if reading.match == Match.SAME]
    added_tokens = setup.tokenizer.added_tokens_decoder
    last_tokens: collections.Counter[int] = collections.Counter()
    for answer in answers:
        trained = answer.ids[: _trained_length(answer)]
        stopping = [token for token in answer.ids if token in stops]
        visible = [token for token in trained[-4:] if setup.decode([token]).strip()]
        if stopping:
            last_tokens[stopping[0]] += 1
        elif visible and visible[-1] in added_tokens:
            last_tokens[visible[-1]] += 1

    for token, number in last_tokens.most_common(1):
        if 2 * number > len(answers):
            return token
    return None


def count_ends(readings: Sequence[Reading], stops: Collection[int]) -> AnswerEnds:
    counts: collections.Counter[str] = collections.Counter()
    for reading in readings:
        row = reading.source.row
        if reading.match == Match.DIFFERENT:
            continue
        answer = _answer(reading)
        stops_in_loss = [in_loss for token, in_loss in zip(answer.ids, answer.in_loss, strict=True) if token in stops]
        if stops_in_loss:
            counts["stopping" if stops_in_loss[0] else "masked"] += 1
        elif not row.is_from_block:
            counts["cut" if row.may_be_cut else "missing"] += 1
    return AnswerEnds(**counts)


def _answer(reading: Reading) -> Row:
    """Return the row from its first trained answer on. If nothing shows where that begins, return the row's end."""
    row = reading.source.row
    if reading.prompt:
        return row.part(len(reading.prompt))
    if row.has_masked_prompt:
        return row.part(row.first_trained)
    return row.part(-2)


def _trained_length(answer: Row) -> int:
    if False in answer.in_loss:
        return answer.in_loss.index(False)
    return len(answer.ids)
