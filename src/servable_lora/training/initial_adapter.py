"""Keeping the adapter as it was before the first step, for initializations that change the base weights.

Without it, the checkpoints of such a run (PiSSA, OLoRA, CorDA) cannot be converted to plain LoRA.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from peft.tuners.lora import LoraLayer

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.prompt_record import INITIAL_FOLDER
from servable_lora.repair import arrays, inits, names
from servable_lora.repair.arrays import Array, LazyArray
from servable_lora.repair.base_weights import BaseWeights
from servable_lora.training import live_model
from servable_lora.training.log import log_failure, logger
from servable_lora.training.sharding.ranks import together
from servable_lora.training.training_run import TrainingRun
from servable_lora.training.upstream import LoraModel, StateDict


class _Wanted:
    """An adapter's LoRA weights, and the weight of its first linear layer, among the entries of a state dict."""

    def __init__(self, model: LoraModel, adapter: str) -> None:
        layers = ((name, m) for name, m in model.named_modules() if isinstance(m, LoraLayer) and adapter in m.lora_A)
        path, layer = next(layers)
        self.module, self.scale = keys.without_prefix(keys.without_wrappers(path)), layer.scaling[adapter]
        self._adapter, self.weight = adapter, f"{keys.PREFIX}{self.module}.base_layer.weight"

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (
            names.adapter_name(name) == self._adapter or names.saved_name(name) == self.weight
        )


def keep(training: TrainingRun) -> None:
    """Every rank must call it, before the first step."""
    model = training.info.model
    with together(training.info.args.device):
        active = () if training.info.is_model_parallel else live_model.active_adapters(model)
        adapters = {
            name: _Wanted(model, name) for name in active if changes_base(model.peft_config[name].init_lora_weights)
        }
    for adapter, wanted in adapters.items():
        state = training.gather(wanted)
        if training.info.writes:
            with log_failure("keep the initial adapter"):
                _choose(training, adapter, wanted, state)


def _choose(training: TrainingRun, adapter: str, wanted: _Wanted, state: StateDict) -> None:
    """The live adapter may be a trained one, and a kept one may be another run's. The right one restores the base."""
    info, record = training.info, training.record
    folder = Path(info.args.output_dir) / INITIAL_FOLDER / adapter
    now = {names.saved_name(name): tensor.detach().float().cpu().numpy().copy() for name, tensor in state.items()}
    entry, residual = BaseWeights(record.planned(adapter)).find(wanted.weight), now.pop(wanted.weight)
    tolerance = 1e-4 if all(tensor.element_size() >= 4 for tensor in state.values()) else 1e-2

    def restores_the_base(candidate: Mapping[str, Array]) -> bool:
        a, b = (candidate.get(key) for key in keys.lora_keys(wanted.module, False))
        if entry is None or a is None or b is None or not entry.shape == residual.shape == (len(b), a.shape[1]):
            return False
        moved = wanted.scale * b @ a
        error = residual + moved - arrays.as_float(arrays.read(entry))
        # Rounding spreads over every direction, and a wrong adapter's error lies along its own.
        along = np.linalg.norm(np.linalg.qr(b)[0].T @ error) + np.linalg.norm(error @ np.linalg.qr(a.T)[0])
        return bool(along <= tolerance * np.linalg.norm(moved))

    if info.state.global_step:
        kept = inits.read_initial(folder) if (folder / SAFETENSORS_FILE).is_file() else {}
        now = {key: array.load() for key, array in kept.items()}
    if not restores_the_base(now):
        logger.warning("The adapter that this run started from was not found. Its checkpoints may not be converted.")
        return
    record.initial_adapters[adapter] = {key: LazyArray.of(array) for key, array in now.items()}
    if not info.state.global_step:
        arrays.save(folder / SAFETENSORS_FILE, record.initial_adapters[adapter])
