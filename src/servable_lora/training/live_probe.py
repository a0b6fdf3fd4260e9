"""Record the live model's output for a later smoke test, without disturbing training."""

import hashlib
from collections.abc import Callable

import msgspec
import torch

from servable_lora.artifacts.evidence import Output, Probe
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.comparison.parity import PROBE_TEXT, PROBE_TOKENS, beginnings
from servable_lora.smoke.scripts import probe
from servable_lora.training import live_model
from servable_lora.training.live_passes import LivePasses
from servable_lora.training.log import log_failure
from servable_lora.training.run_info import RunInfo
from servable_lora.training.upstream import StateDict


class ProbeRecorder:
    """Records the model's output with its one active adapter.

    The forward pass of a sharded model needs every rank, so all ranks must call `record`.
    """

    def __init__(self, info: RunInfo, passes: LivePasses, task: Output) -> None:
        self._info = info
        self._passes = passes
        self._task = task
        self._original: Probe | None = None
        self._final: tuple[set[bytes], Probe | None] = (set(), None)

        active = live_model.active_adapters(info.model)
        self.adapter = active[0] if len(active) == 1 else None
        config = info.model.peft_config.get(self.adapter or "")
        self._changes_base = config is not None and bool(
            changes_base(config.init_lora_weights) or getattr(config, "trainable_token_indices", None)
        )

        can_show_base = task == "generate" or not self._changes_base  # the untrained model has another head
        self._takes_part = passes.takes_part and can_show_base

    def begin(self) -> None:
        """Record the base model's output before the first step, if that cannot be done later.

        With trained tokens, or base weights moved into the adapter, only the untrained model gives that output.
        """
        if self._changes_base and self._info.progress.global_step == 0:
            self._original = self._run()

    def record(self) -> Probe | None:
        current = self._run()
        if not self._changes_base:
            return current
        if current is None or self._original is None:
            return None
        return msgspec.structs.replace(current, base=self._original.trained, gain=1.0, amplified=None, likeliest=None)

    def keep_final(self, found: Probe | None, weights: StateDict | None) -> None:
        digests = _digests(weights) if found else set()
        self._final = (digests, found)

    def final(self, weights: Callable[[], StateDict | None]) -> Probe | None:
        """Return the probe from the end of training, if the model had these weights then."""
        final_digests, final_probe = self._final
        if final_probe is None:
            return None

        digests = _digests(weights())
        if digests and digests <= final_digests:
            return final_probe
        return None

    def _run(self) -> Probe | None:
        if self.adapter is None or not self._takes_part:
            return None

        settings = self._info.settings
        with log_failure("record the trained model's log-probabilities"):
            with self._passes.running():
                ids = probe_ids(self._info)
                fields = probe.record(
                    self._passes.model, self.adapter, ids, settings.device, self._task, lengths=beginnings(ids)
                )

            dtype = settings.mixed_precision or fields["dtype"]
            recorded = msgspec.convert({**fields, "dtype": dtype}, Probe)
            if recorded.is_finite:
                return recorded
        return None


def probe_ids(info: RunInfo) -> list[int]:
    """Return the token ids of a fixed, neutral text."""
    vocab_size = live_model.vocab_size(info.model) or 256
    if info.renderer:
        ids = [token for token in info.renderer.tokenizer.encode(PROBE_TEXT) if token < vocab_size]
        return ids[:PROBE_TOKENS]
    return [(7919 * position) % min(vocab_size, 20_000) for position in range(1, PROBE_TOKENS + 1)]


def _digests(weights: StateDict | None) -> set[bytes]:
    if not weights:
        return set()

    digests = set()
    for tensor in weights.values():
        flat = tensor.detach().cpu().reshape(-1)
        digests.add(hashlib.sha256(flat.view(torch.uint8).numpy().data).digest())
    return digests
