"""Asking a running server about the probe, with an adapter and without."""

import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from servable_lora.artifacts.evidence import Probe
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.comparison import parity
from servable_lora.engines.server_client import Client
from servable_lora.errors import HttpError, NotRunError
from servable_lora.formats.small_files import read_object
from servable_lora.rules import Check

_LIKELIEST = (-40, 1e-3)  # the range for the log-probability of a text's likeliest token. Logits lie outside it
_RECENT_SECONDS = 10
VALUES = {"generate": "log-probabilities", "classify": "scores", "embed": "vectors"}
WITH_COPIES = "Run `servable-lora verify --smoke URL`, which loads such a copy, where the server can see its files."


class NotFiniteError(Exception):
    """With the adapter, the server gives NaN or infinity."""


@dataclass
class Prober:
    server: Client
    scratch: Path | None
    """The folder for copies with another `lora_alpha`, which the server must see. With None, no copies are made."""
    in_float32: bool = False
    loaded_as: Callable[[], str] | None = None
    """Gives the name under which the server has the adapter itself. Otherwise it is loaded for each request."""
    server_path: Callable[[Path], str] = os.path.abspath

    def __post_init__(self) -> None:
        self._name, self._root = self.server.base_model()
        self._bases: dict[object, list[float]] = {}
        self._stand_ins: dict[tuple[Path, tuple[int, ...]], list[float]] = {}
        self._last: tuple[tuple[int, ...], list[float]] = ((), [])

    def probe_ids(self) -> list[int]:
        return self.server.tokenize(self._name, parity.PROBE_TEXT)[: parity.PROBE_TOKENS]

    def base_beside(self, check: Check, probe: Probe) -> tuple[list[float], bool]:
        """Return the base model's answer, and whether it is sure that no other client's adapter has changed it."""
        ids = probe.token_ids
        started = time.monotonic()
        key = _key(check, ids)
        is_known = key in self._bases
        if is_known or not may_mix_up(check):
            return self._base(check, ids), True

        stand_in = self._stand_in_for_base(check, ids)
        if stand_in:
            return stand_in, True

        base = self._base(check, ids)
        if not may_be_changed(base, probe):
            return base, True
        if not self.server.may_have_run_adapters(time.monotonic() - started):
            return base, True

        stand_in = self._switched_off(check, ids)
        if stand_in:
            return stand_in, True
        return self._bases.pop(key), False

    def _stand_in_for_base(self, check: Check, ids: tuple[int, ...]) -> list[float] | None:
        """Ask a copy whose LoRA is switched off, if other clients' adapters would change the base model's answer."""
        if not (may_mix_up(check) and self.server.pacer.sees_other_clients()):
            return None
        if not self.server.may_have_run_adapters(_RECENT_SECONDS):
            return None
        return self._switched_off(check, ids)

    def _switched_off(self, check: Check, ids: tuple[int, ...]) -> list[float] | None:
        """Let a copy whose LoRA is switched off stand for the base model, where other adapters can change that one.

        Return its answer, or None if no such copy is needed or can be loaded.
        """
        if not may_mix_up(check):
            return None

        question = (check.folder, ids)
        if question not in self._stand_ins:
            try:
                self._stand_ins[question] = self._adapted(check, ids, 0.0)
            except NotRunError:
                return None
        answer = self._stand_ins[question]
        self._bases[_key(check, ids)] = answer
        return answer

    def _base_after_adapter(self, check: Check, ids: tuple[int, ...]) -> list[float] | None:
        """Ask the base model again, right after a request for the adapter. Return None where that shows nothing.

        With --max-loras 1, the adapter has then taken the place of any earlier one with LoRA on lm_head.
        """
        if not may_mix_up(check) or _has_head_lora(check) or self.server.pacer.sees_other_clients():
            return None
        return self._ask_base(check, ids)

    def _ask(self, check: Check, model: str, ids: tuple[int, ...]) -> list[float]:
        task = check.task.kind
        if task not in ("classify", "embed"):
            return self.server.log_probabilities(model, ids, with_head_lora=_has_head_lora(check))

        texts = [ids[:length] for length in parity.beginnings(ids)]
        values: list[float] = []
        for row in self.server.pooled(model, task, texts):
            if task == "embed":
                row = _normalized(row)
            values += row
        return values

    def _base(self, check: Check, ids: tuple[int, ...]) -> list[float]:
        key = _key(check, ids)
        if key not in self._bases:
            self._bases[key] = self._ask_base(check, ids)
        return self._bases[key]

    def _ask_base(self, check: Check, ids: tuple[int, ...]) -> list[float]:
        if check.adapter.heads:  # there are no scores without the adapter's head, so only its LoRA is switched off
            return self._adapted(check, ids, 0.0)

        try:
            values = self._ask(check, self._name, ids)
        except HttpError as error:
            remedy = f"Check that it runs the adapter's base model, and that it gives {VALUES[check.task.kind]}."
            raise NotRunError(f"The server refused a request without any adapter ({error}).", remedy) from None

        if not all(map(math.isfinite, values)):
            detail = f"The server's base model gives no usable {VALUES[check.task.kind]}."
            raise NotRunError(detail, "Restart it in bfloat16.")
        if check.task.kind == "generate" and not _may_be_log_probabilities(values):
            raise NotRunError(
                "What the server gives as log-probabilities are not the model's own.",
                "Use a server that was started without --logprobs-mode.",
            )
        return values

    def loaded(self, check: Check, gain: float = 1.0) -> AbstractContextManager[str]:
        """Return a context that gives the server's name for the adapter, with its update multiplied by `gain`."""
        if gain == 1 and self.loaded_as:
            return nullcontext(self.loaded_as())

        if gain == 1:
            folder = check.folder
        else:
            folder = self._amplified(check, gain)
        path = self.server_path(folder)
        return self.server.adapter(path, fused_experts=check.layers.has_fused_experts)

    def _adapted(self, check: Check, ids: tuple[int, ...], gain: float) -> list[float]:
        with self.loaded(check, gain) as name:
            values = self._ask(check, name, ids)
        if not all(map(math.isfinite, values)):
            raise NotFiniteError
        if gain == 1:
            self._last = (ids, values)
        return values

    def _amplified(self, check: Check, gain: float) -> Path:
        """Write a copy of the adapter whose `lora_alpha` is multiplied by `gain`, and return its folder."""
        if self.scratch is None:
            raise NotRunError("Its effect can be measured only with a copy that has another lora_alpha.", WITH_COPIES)

        config = read_object(check.folder / CONFIG_FILE)
        weights = check.adapter.weights_file
        assert weights is not None
        config["lora_alpha"] *= gain
        alpha_pattern = config.get("alpha_pattern") or {}
        config["alpha_pattern"] = {key: alpha * gain for key, alpha in alpha_pattern.items()}

        self.scratch.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        folder.chmod(0o755)  # the server may run as another user
        (folder / CONFIG_FILE).write_text(json.dumps(config))
        # Relative, because the server may have mounted both folders somewhere else.
        target = os.path.relpath(check.folder.resolve() / weights, folder.resolve())
        (folder / weights).symlink_to(target)
        return folder


def may_mix_up(check: Check) -> bool:
    """Whether the test needs requests for the base model, on an engine that can give them an adapter."""
    return not check.adapter.heads and check.engine.under_load.mixes_up_base_requests


def may_be_changed(base: list[float], probe: Probe) -> bool:
    """Whether the server's base model differs from training's in a way that another adapter could cause."""
    if len(base) != len(probe.base):
        return False
    return parity.distance(base, probe.base) >= parity.EXACT_FLOOR * parity.unit(probe)


def _may_be_log_probabilities(values: list[float]) -> bool:
    lowest, highest = _LIKELIEST
    return any(values) and lowest < max(values) < highest


def _normalized(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]


def _key(check: Check, ids: tuple[int, ...]) -> object:
    """Return a value that is the same for two requests that get the same answer from the base model."""
    folder_with_head = check.folder if check.adapter.heads else None
    return ids, _has_head_lora(check), folder_with_head


def _has_head_lora(check: Check) -> bool:
    return any(pair.module.endswith("lm_head") for pair in check.adapter.pairs)
