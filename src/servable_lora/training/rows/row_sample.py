"""Keep a sample of the rows that the model gets in its first steps. It only watches, and the rows stay in memory."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from servable_lora.training import live_model
from servable_lora.training.log import log_failure
from servable_lora.training.rows.batches import Batch, Row, rows_of
from servable_lora.training.upstream import LoraModel

MOST_ROWS = 64
_MOST_OF_ONE_LENGTH = 48
"""Grouping by length puts all truncated rows first. This leaves room for some that are whole."""


class RowSample:
    """The distinct rows of the watched steps.

    The gradient of the model's last hidden state shows which tokens are in the loss, whatever computes that loss. The
    trainer's batch is read where there is no such gradient: in a compiled model, or when all rewards are equal. It
    comes first where the model generates its answers, since such a loss may leave out any of their tokens.
    """

    def __init__(self, model: LoraModel, *, is_compiled: bool, generates_answers: bool) -> None:
        self._model = model
        self._is_compiled = is_compiled
        self._generates_answers = generates_answers
        self.rows: dict[Row, None] = {}
        self._from_gradients: list[Row] = []
        self._from_batches: list[Row] = []
        self._hooks = contextlib.ExitStack()
        self._is_watching = False

    def begin_step(self) -> None:
        self._is_watching = len(self.rows) < MOST_ROWS
        if self._is_watching and not self._is_compiled:
            backbone = live_model.network(self._model).base_model
            self._hooks.enter_context(backbone.register_forward_hook(self._see_forward_pass, with_kwargs=True))

    def see_batch(self, batch: object) -> None:
        if self._is_watching and isinstance(batch, Mapping):
            _add_rows(self._from_batches, batch)

    def add_batch(self, batch: Batch) -> None:
        _add_rows(self._from_batches, batch)
        self.end_step()

    def end_step(self) -> None:
        self._hooks.close()
        self._is_watching = False
        rows = self._from_gradients or self._from_batches
        if self._generates_answers and self._from_batches:
            rows = self._from_batches
        for row in rows:
            as_long = sum(len(kept.ids) == len(row.ids) for kept in self.rows)
            if as_long < _MOST_OF_ONE_LENGTH:
                self.rows[row] = None
        self._from_gradients = []
        self._from_batches = []

    def _see_forward_pass(self, _module: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        ids = args[0] if args else kwargs.get("input_ids")
        states = getattr(output, "last_hidden_state", None)
        if not (isinstance(ids, torch.Tensor) and isinstance(states, torch.Tensor)):
            return
        if not states.requires_grad or states.shape[:2] != ids.shape:
            return

        batch = {"input_ids": ids, **{name: kwargs.get(name) for name in ("attention_mask", "position_ids")}}

        def see_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                predicts_next = gradient.any(-1)
                _add_rows(self._from_gradients, batch | {"completion_mask": predicts_next.roll(1, 1)})

        states.register_hook(see_gradient)  # type: ignore[no-untyped-call]


def _add_rows(rows: list[Row], batch: Batch) -> None:
    with log_failure("read the rows of a batch"):
        rows += itertools.islice(rows_of(batch), MOST_ROWS - len(rows))
