"""Keeping the adapter that PiSSA and its kin start from. Without it, their checkpoints cannot be converted."""

from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import numpy as np
from peft.tuners.lora import LoraLayer

from servable_lora.model import keys
from servable_lora.model.adapter import SAFETENSORS_FILE
from servable_lora.model.config import changes_base
from servable_lora.model.prompt import INITIAL_FOLDER
from servable_lora.repair import arrays, inits, names
from servable_lora.repair.arrays import Array
from servable_lora.repair.originals import Originals
from servable_lora.training import live
from servable_lora.training.job import Job
from servable_lora.training.log import contained, logger
from servable_lora.training.run import Run
from servable_lora.training.shards import StateDict


class _Wanted:
    """An adapter's factors, and the weight of its first linear layer, among the entries of a state dict."""

    def __init__(self, model: Any, adapter: str) -> None:
        layers = ((name, m) for name, m in model.named_modules() if isinstance(m, LoraLayer) and adapter in m.lora_A)
        path, layer = next(layers)
        self.module, self.scale = keys.without_prefix(keys.without_wrappers(path)), layer.scaling[adapter]
        self._adapter, self.weight = adapter, f"{keys.PREFIX}{self.module}.base_layer.weight"

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (
            names.adapter_name(name) == self._adapter or names.saved_name(name) == self.weight
        )


def keep(job: Job, gather: Callable[[Container[str]], StateDict], run: Callable[[], Run]) -> None:
    """Every rank must call it, before the first step."""
    for adapter in live.active_adapters(job.model):
        if changes_base(job.model.peft_config[adapter].init_lora_weights):
            with contained("keep the initial adapter"):
                state = gather(wanted := _Wanted(job.model, adapter))
                if job.writes:
                    _choose(job, run(), adapter, wanted, state)


def _choose(job: Job, run: Run, adapter: str, wanted: _Wanted, state: StateDict) -> None:
    """The live adapter may be a trained one, and a kept one may be another run's. The right one restores the base."""
    folder = Path(job.args.output_dir) / INITIAL_FOLDER / adapter
    now = {names.saved_name(name): tensor.detach().float().cpu().numpy().copy() for name, tensor in state.items()}
    entry = Originals(run.case(live.planned_adapter(job.model, adapter), adapter)).find(wanted.weight)
    residual = now.pop(wanted.weight)
    tolerance = 1e-4 if all(tensor.element_size() >= 4 for tensor in state.values()) else 1e-2

    def restores_the_base(candidate: dict[str, Array]) -> bool:
        a, b = (candidate.get(key) for key in keys.factor_keys(wanted.module, False))
        if entry is None or a is None or b is None or not entry.shape == residual.shape == (len(b), a.shape[1]):
            return False
        moved = wanted.scale * b @ a
        error = residual + moved - arrays.precise(arrays.read(entry))
        # Rounding spreads over every direction, and a wrong adapter's error lies along its own.
        along = np.linalg.norm(np.linalg.qr(b)[0].T @ error) + np.linalg.norm(error @ np.linalg.qr(a.T)[0])
        return bool(along <= tolerance * np.linalg.norm(moved))

    if (
        (folder / SAFETENSORS_FILE).is_file()
        and job.state.global_step
        and restores_the_base(inits.read_initial(folder))
    ):
        run.initial[adapter] = inits.read_initial(folder)
    elif not job.state.global_step and restores_the_base(now):
        run.initial[adapter] = now
        arrays.save(folder / SAFETENSORS_FILE, now)
    else:
        logger.warning("The adapter that this run started from is not at hand. Its checkpoints may not convert.")
