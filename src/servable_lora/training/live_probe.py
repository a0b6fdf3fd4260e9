"""Recording the live model's output for a later smoke test, without disturbing training."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch

from servable_lora.artifacts.evidence import Output, Probe
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.smoke.parity import PROBE_TEXT, PROBE_TOKENS, beginnings
from servable_lora.smoke.scripts import probe
from servable_lora.training import live_model
from servable_lora.training.log import log_failure
from servable_lora.training.run_info import RunInfo
from servable_lora.training.sharding.gather import Gather
from servable_lora.training.sharding.ranks import forward_together
from servable_lora.training.undisturbed import own_random_state
from servable_lora.training.upstream import StateDict


class ProbeRecorder:
    """For the one active adapter. A sharded model's forward pass needs every rank, so all must call `record`."""

    def __init__(self, info: RunInfo, outermost: torch.nn.Module, shards: Gather | None, task: Output) -> None:
        self._info, self._shards, self._task = info, shards, task
        self._takes_part = (shards is not None or info.writes) and not info.is_model_parallel
        self._final: tuple[set[bytes], Probe | None] = (set(), None)
        holder = info.outer_model if info.has_value_head else info.model
        self._model: Any = outermost if info.sharding.startswith("fsdp") else holder
        active = live_model.active_adapters(info.model)
        self.adapter = active[0] if len(active) == 1 else None
        config = info.model.peft_config.get(self.adapter or "")
        self._changes_base = config is not None and bool(
            changes_base(config.init_lora_weights) or getattr(config, "trainable_token_indices", None)
        )
        self._takes_part &= task == "generate" or not self._changes_base  # the untrained model has another head
        self._original: Probe | None = None

    def begin(self) -> None:
        """With trained tokens, or base weights moved into the adapter, only the untrained model shows the base."""
        if self._changes_base and self._info.state.global_step == 0:
            self._original = self._run()

    def record(self) -> Probe | None:
        if not self._changes_base:
            return self._run()
        found, original = self._run(), self._original
        return found and original and msgspec.structs.replace(found, base=original.trained, gain=1.0, amplified=None)

    def keep_final(self, found: Probe | None, weights: StateDict | None) -> None:
        self._final = (_digests(weights) if found else set(), found)

    def final(self, weights: Callable[[], StateDict | None]) -> Probe | None:
        """The probe from the end of training, if the model had these weights then."""
        digests, found = self._final
        return found if found and (now := _digests(weights())) and now <= digests else None

    def _run(self) -> Probe | None:
        if self.adapter is None or not self._takes_part:
            return None
        args = self._info.args
        with log_failure("record the trained model's log-probabilities"):
            with self._on_every_rank(), self._undisturbed():
                ids = self._token_ids()
                fields = probe.record(self._model, self.adapter, ids, args.device, self._task, lengths=beginnings(ids))
            mixed = "bfloat16" if args.bf16 else "float16" if args.fp16 else fields["dtype"]
            found = msgspec.convert({**fields, "dtype": mixed}, Probe)
            return found if found.is_finite else None
        return None

    def _on_every_rank(self) -> contextlib.AbstractContextManager[None]:
        if self._shards is None:
            return contextlib.nullcontext()
        return forward_together(self._shards.forward_units, self._info.args.device)

    def _token_ids(self) -> list[int]:
        rows = live_model.vocab_size(self._info.model) or 256
        if renderer := self._info.renderer:
            return [token for token in renderer.tokenizer.encode(PROBE_TEXT) if token < rows][:PROBE_TOKENS]
        return [(7919 * position) % min(rows, 20_000) for position in range(1, PROBE_TOKENS + 1)]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        modes, device = {module: module.training for module in self._model.modules()}, self._info.args.device
        try:
            with own_random_state(device), _without_compiling():
                for module in modes:  # `eval()` would also make transformers exchange the layers' kernels
                    # On some CPUs, a bitsandbytes layer repacks its weight for good when it runs in evaluation mode.
                    module.training &= type(module).__module__.startswith("bitsandbytes.")
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
                if self._info.sharding == "fsdp2" and hasattr(module, "reshard"):
                    module.reshard()  # the root stays gathered after a forward pass


def _without_compiling() -> contextlib.AbstractContextManager[None]:
    """A compiled model would be compiled again for each of the probe's scales. torch 2.6 added the switch."""
    set_stance: Any = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    stance: contextlib.AbstractContextManager[None] = set_stance("force_eager")
    return stance


def _digests(weights: StateDict | None) -> set[bytes]:
    flat = (tensor.detach().cpu().reshape(-1) for tensor in (weights or {}).values())
    return {hashlib.sha256(tensor.view(torch.uint8).numpy().data).digest() for tensor in flat}
