"""Split a training batch into its rows, without their padding."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

_IGNORED = -100
_WHOLE_ROWS = ("", "chosen_", "rejected_", "completion_")
"""The prefixes of the keys under which trainers keep whole rows."""
_PROMPTS_AND_ANSWERS = (
    ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"),
    ("prompt_input_ids", "prompt_attention_mask", "chosen_input_ids", "chosen_attention_mask"),
)

Batch = Mapping[str, Any]


class Row(NamedTuple):
    ids: tuple[int, ...]
    in_loss: tuple[bool, ...]
    """For each token, whether the model is trained to predict it."""
    may_be_cut: bool = False
    """Whether it is as long as the longest row of the sample, so that truncation may have shortened it."""
    is_from_block: bool = False
    """Whether packing has cut it from a stream of examples, so that it goes on in another row."""
    has_its_start: bool = True

    @property
    def first_trained(self) -> int:
        return self.in_loss.index(True)

    @property
    def has_masked_prompt(self) -> bool:
        """The first token is never predicted, and the second is often masked along with a BOS."""
        return self.first_trained > 2

    def part(self, start: int, end: int | None = None) -> "Row":
        return self._replace(ids=self.ids[start:end], in_loss=self.in_loss[start:end])


def rows_of(batch: Batch) -> Iterator[Row]:
    """Yield each row that has a token in the loss. A packed row is split where its positions start again."""
    for columns in _tables(batch):
        for values in zip(*(column.tolist() for column in columns), strict=True):
            for row in _split(*values):
                if any(row.in_loss):
                    yield row


def has_rows(batch: object) -> bool:
    return isinstance(batch, Mapping) and bool(_tables(batch))


class _Table(NamedTuple):
    """Four tensors of one shape, with a line for each sequence."""

    ids: torch.Tensor
    in_loss: torch.Tensor
    attended: torch.Tensor
    positions: torch.Tensor


def _tables(batch: Batch) -> list[_Table]:
    """Read the batch in the layouts of transformers' and TRL's trainers. In any other, nothing is found."""
    tables = []
    for prefix in _WHOLE_ROWS:
        ids = _matrix(batch.get(f"{prefix}input_ids"))
        in_loss = _loss_mask(batch, prefix)
        if ids is not None and in_loss is not None and in_loss.shape == ids.shape:
            tables.append(_table(ids, in_loss, batch.get(f"{prefix}attention_mask"), batch.get("position_ids")))
    if tables:
        return tables

    for names in _PROMPTS_AND_ANSWERS:
        if all(_matrix(batch.get(name)) is not None for name in names):
            prompt, prompt_mask, answer, answer_mask = (batch[name].cpu() for name in names)
            ids = torch.cat([prompt, answer], 1)
            in_loss = torch.cat([torch.zeros_like(prompt_mask), answer_mask], 1) != 0
            return [_table(ids, in_loss, torch.cat([prompt_mask, answer_mask], 1), None)]
    return []


def _matrix(value: object) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor) and value.ndim == 2:
        return value
    return None


def _loss_mask(batch: Batch, prefix: str) -> torch.Tensor | None:
    labels = _matrix(batch.get(f"{prefix}labels"))
    if labels is not None:
        return labels != _IGNORED
    mask = _matrix(batch.get("completion_mask"))
    if mask is not None:
        return mask != 0
    return None


def _table(ids: torch.Tensor, in_loss: torch.Tensor, attention_mask: object, position_ids: object) -> _Table:
    attended = _matrix(attention_mask)
    if attended is None or attended.shape != ids.shape:
        attended = torch.ones_like(ids)

    positions = torch.ones_like(ids)
    if isinstance(position_ids, torch.Tensor) and position_ids.shape[-2:] == ids.shape:
        positions = position_ids.reshape(-1, *ids.shape)[0]  # a multimodal model has one for each axis
    return _Table(ids, in_loss, attended != 0, positions)


def _split(ids: list[int], in_loss: list[bool], attended: list[bool], positions: list[int]) -> Iterator[Row]:
    """Yield the rows of one sequence. Only its two ends count as padding: a collator may also mask an EOS inside."""
    if not any(attended):
        return
    start = attended.index(True)
    end = len(attended) - attended[::-1].index(True)
    if end < len(ids) and in_loss[end]:  # the answer's last token is trained to predict the padding, often an EOS
        end += 1

    restarts = [index for index in range(start + 1, end) if positions[index] == 0]
    for first, last in itertools.pairwise([start, *restarts, end]):
        while last - first > 1 and ids[last - 1] == ids[last - 2] and not any(in_loss[last - 2 : last]):
            last -= 1  # padding that no attention mask shows
        yield Row(tuple(ids[first:last]), (False, *in_loss[first + 1 : last]))
