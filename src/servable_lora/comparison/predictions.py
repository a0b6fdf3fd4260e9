"""The stages `base` and `adapter` from any server's predictions of the next token, and the numbers beside them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from servable_lora.artifacts.evidence import MOSTLY_KEPT, Likeliest, Probe, ScoredChat
from servable_lora.artifacts.stages import Agreement, Answers, Kept, Stage
from servable_lora.comparison import kept, parity
from servable_lora.comparison.trained import TrainedSide
from servable_lora.engines.compared_model import Prediction, ServedModel
from servable_lora.engines.requests import if_shown

ANSWER_TOKENS = 32
"""How much of an answer is compared, and shown."""
SHOWN_ANSWERS = 3

_FEWEST_POSITIONS = 16
_IF_LOST = (
    "Check that the server has this adapter at a scale of 1, or a model into which it was merged once. "
    "`compare` with that model's files shows whether the merge or the quantization has lost it."
)
_IF_UNCLEAR = "Pass conversations like those of training with --chats, on which the fine-tune has more effect."


class _Text(NamedTuple):
    """A text with the reference's predictions, from position `first` on."""

    ids: Sequence[int]
    first: int
    base: list[Prediction]
    trained: list[Prediction]
    rounded: list[Prediction] | None = None


class Measured(NamedTuple):
    base: Stage
    adapter: Stage
    kept: Kept | None = None
    agreement: Agreement | None = None
    rounding: Agreement | None = None


def compare_predictions(trained: TrainedSide, model: ServedModel, report: Callable[[int, int], None]) -> Measured:
    """Compare on the user's chats, or else on the probe. `report` is told how many texts are done, and of how many."""
    reference = trained.reference
    texts = [_of_chat(scored) for scored in reference.scored_chats]
    source = "In the answers of your chats"
    are_short = sum(len(text.base) for text in texts) < _FEWEST_POSITIONS
    if are_short and reference.probe:
        source = "In your chats and a fixed text" if texts else "In the output for a fixed text"
        texts.append(_of_probe(reference.probe))
    if not texts:
        remedy = "Run this where PEFT can run the base model, or train with the callback, which records its output."
        return _not_measured(f"The trained model's output is not known: {reference.why_missing}.", remedy)

    base_model = model.without_adapter()
    served: list[Prediction] = []
    served_base: list[Prediction] = []
    for number, text in enumerate(texts):
        report(number, len(texts))
        served += map(_usable, model.predictions(text.ids, text.first, trained.codec))
        if base_model:
            served_base += map(_usable, base_model.predictions(text.ids, text.first, trained.codec))
    report(len(texts), len(texts))

    base = [prediction for text in texts for prediction in text.base]
    wanted = [prediction for text in texts for prediction in text.trained]
    table = _table([base, wanted, served, served_base or base])
    if len(set(table.positions)) < _FEWEST_POSITIONS:
        remedy = "Compare with the files of the model that it serves. It may also need a longer context."
        return _not_measured("The server shows the log-probabilities of too few tokens.", remedy)

    rounded = [prediction for text in texts for prediction in text.rounded or [{}] * len(text.base)]
    base_stage = _base_stage(table, model, trained)
    rounding = _agreement(base, rounded)
    if base_stage.result == "same":
        rounding = _agreement(base, served_base)

    share = _kept(table)
    if share is None:
        adapter = Stage("adapter", "not-compared", "The adapter does not change the trained model's output here.")
    else:
        adapter = kept.adapter_stage(share, source, _IF_LOST, _IF_UNCLEAR)
        if are_short and _is_only_drowned(share) and model.is_quantized():
            detail = f"{source}, quantization changes more than the fine-tune does. On its own data it may not."
            adapter = Stage("adapter", "not-compared", detail, _IF_UNCLEAR)
            share = None
    return Measured(base_stage, adapter, share, _agreement(wanted, served), rounding)


def _is_only_drowned(share: Kept) -> bool:
    return abs(share.scale - 1) < 0.25 and share.share < min(share.scale - 0.05, MOSTLY_KEPT)


def _not_measured(reason: str, remedy: str) -> Measured:
    return Measured(Stage("base", "not-compared", reason), Stage("adapter", "not-compared", reason, remedy))


def _of_chat(scored: ScoredChat) -> _Text:
    return _with_likeliest(scored.token_ids, scored.prompt_length, scored.likeliest)


def _of_probe(probe: Probe) -> _Text:
    if probe.likeliest:
        text = _with_likeliest(probe.token_ids, 1, probe.likeliest)
    else:
        text = _Text(probe.token_ids, 1, [{} for _ in probe.base], [{} for _ in probe.base])
    for position, token in enumerate(probe.token_ids[1:]):
        text.base[position][token] = probe.base[position]
        text.trained[position][token] = probe.trained[position]
    return text


def _with_likeliest(ids: Sequence[int], first: int, likeliest: Likeliest) -> _Text:
    width = len(likeliest.ids) // (len(ids) - first)

    def by_position(values: Sequence[float]) -> list[Prediction]:
        pairs = list(zip(likeliest.ids, values, strict=True))
        return [dict(pairs[start : start + width]) for start in range(0, len(pairs), width)]

    rounded = by_position(likeliest.rounded) if likeliest.rounded else None
    return _Text(ids, first, by_position(likeliest.base), by_position(likeliest.trained), rounded)


def _usable(prediction: Prediction) -> Prediction:
    """Drop what cannot be the model's own log-probabilities: logits, or those after a request has forced a token."""
    usable = {token: value for token, value in prediction.items() if -100 < value < math.inf}
    if len(usable) < 2 or max(usable.values()) > 1e-3:
        return {}
    return usable


class _Table(NamedTuple):
    """The log-probabilities of each token that all sides know, at each position."""

    positions: list[int]
    base: kept.Numbers
    trained: kept.Numbers
    served: kept.Numbers
    served_base: kept.Numbers


def _table(sides: Sequence[Sequence[Prediction]]) -> _Table:
    positions = []
    rows = []
    for position, predictions in enumerate(zip(*sides, strict=True)):
        for token in set.intersection(*map(set, predictions)):
            positions.append(position)
            rows.append([prediction[token] for prediction in predictions])
    return _Table(positions, *np.array(rows, np.float64).reshape(-1, len(sides)).T)


def _base_stage(table: _Table, model: ServedModel, trained: TrainedSide) -> Stage:
    if model.without_adapter() is None:
        return Stage("base", "not-compared", "The server has the model only as a whole.")

    gap = parity.distance(list(table.base), list(table.served_base))
    if gap <= parity.HALF_FLOOR:
        return Stage("base", "same", f"Its log-probabilities differ by {gap:.2g}.")
    if model.is_quantized() or parity.is_quantized(trained.check):
        return Stage("base", "not-compared", f"It is quantized, and its log-probabilities differ by {gap:.2g}.")
    detail = f"The server has other base weights: without an adapter, its log-probabilities differ by {gap:.2g}."
    return Stage("base", "differs", detail, parity.SERVE_TRAINED_BASE)


def _kept(table: _Table) -> Kept | None:
    """Measure the effect from the server's own base model, if that explains its output better than training's does."""
    want = table.trained - table.base
    got = table.served - table.base
    rounding = parity.USUAL_FLOOR

    from_own_base = table.served - table.served_base
    if np.linalg.norm(from_own_base - want) < np.linalg.norm(got - want):
        got = from_own_base
        gap = parity.distance(list(table.base), list(table.served_base))
        rounding = max(math.sqrt(2) * gap, rounding)
    _, positions = np.unique(table.positions, return_inverse=True)
    return kept.of_outputs(want, got, positions, rounding)


def _agreement(reference: Sequence[Prediction], other: Sequence[Prediction]) -> Agreement | None:
    """None if the reference lacks the likeliest tokens, as the probe in a manifest of 0.1.0 does."""
    pairs = [(ours, theirs) for ours, theirs in zip(reference, other, strict=False) if len(ours) > 1 and theirs]
    if not pairs:
        return None
    divergences = [sum(_divergence_terms(ours, theirs)) for ours, theirs in pairs]
    agreeing = [_top_token(ours) == _top_token(theirs) for ours, theirs in pairs]
    divergence = float(f"{max(np.mean(divergences), 0):.3g}")
    return Agreement(divergence, round(float(np.mean(agreeing)), 3), len(pairs))


def _top_token(prediction: Prediction) -> int:
    return max(sorted(prediction), key=prediction.__getitem__)


def _divergence_terms(ours: Prediction, theirs: Prediction) -> Iterator[float]:
    """Yield the terms of the KL divergence: one for each token that both know, and one for all other tokens."""
    our_rest = 1.0
    their_rest = 1.0
    for token in ours.keys() & theirs.keys():
        probability = math.exp(min(ours[token], 0))
        our_rest -= probability
        their_rest -= math.exp(min(theirs[token], 0))
        yield probability * (ours[token] - theirs[token])

    our_rest = max(our_rest, 1e-6)
    yield our_rest * math.log(our_rest / max(their_rest, 1e-6))


def answers_side_by_side(trained: TrainedSide, model: ServedModel) -> tuple[Answers, ...]:
    reference = trained.reference
    if trained.codec is None or not trained.has_chats:
        return ()

    answers = []
    for own, scored in zip(reference.chats, reference.scored_chats, strict=False):
        if scored.base_answer is None or scored.trained_answer is None:
            continue
        with if_shown():
            served = model.answer(own.chat, ANSWER_TOKENS)
            base_answer = trained.codec.decode(scored.base_answer)
            answers.append(Answers(own.question, base_answer, trained.codec.decode(scored.trained_answer), served))
    return tuple(answers)
