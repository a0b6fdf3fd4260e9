"""Recording the live model's log-probabilities for a smoke test, without disturbing training."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from servable_lora.model.config import changes_base
from servable_lora.model.evidence import Probe
from servable_lora.smoke.parity import PROBE_TEXT, PROBE_TOKENS
from servable_lora.smoke.scripts import probe
from servable_lora.training import live
from servable_lora.training.job import Job
from servable_lora.training.log import contained


class Probes:
    """For the one active adapter. A sharded model's forward pass needs every rank, so all must call `record`."""

    def __init__(self, job: Job, outermost: Any, *, sharded: bool) -> None:
        self._job, self._takes_part = job, (sharded or job.writes) and not job.is_split_otherwise
        self._model = outermost if job.sharding == "fsdp1" else job.model
        active = live.active_adapters(job.model)
        self.adapter = active[0] if len(active) == 1 else None
        self._changes_base = bool(self.adapter) and changes_base(job.model.peft_config[self.adapter].init_lora_weights)
        self._original: Probe | None = None

    def begin(self) -> None:
        """PiSSA and its kin take a part of the base into the adapter, so only the untrained model shows the base."""
        if self._changes_base and self._job.state.global_step == 0:
            self._original = self._run()

    def record(self) -> Probe | None:
        if not self._changes_base:
            return self._run()
        found, original = self._run(), self._original
        return found and original and msgspec.structs.replace(found, base=original.trained, gain=1.0, amplified=None)

    def _run(self) -> Probe | None:
        if self.adapter is None or not self._takes_part:
            return None
        args = self._job.args
        with contained("record the probe"), self._undisturbed():
            fields = probe.record(self._model, self.adapter, self._token_ids(), args.device)
            mixed = "bfloat16" if args.bf16 else "float16" if args.fp16 else fields["dtype"]
            found = msgspec.convert({**fields, "dtype": mixed}, Probe)
            return found if found.is_finite else None
        return None

    def _token_ids(self) -> list[int]:
        rows = live.vocab_size(self._job.model) or 256
        if renderer := self._job.renderer:
            return [token for token in renderer.tokenizer(PROBE_TEXT)["input_ids"] if token < rows][:PROBE_TOKENS]
        return [(7919 * position) % min(rows, 20_000) for position in range(1, PROBE_TOKENS + 1)]

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        modes, device = {module: module.training for module in self._model.modules()}, self._job.args.device
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self._model.eval()
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
                if self._job.sharding == "fsdp2" and hasattr(module, "reshard"):
                    module.reshard()  # the root stays gathered after a forward pass
