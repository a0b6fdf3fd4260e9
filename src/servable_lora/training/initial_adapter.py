"""Keep the adapter as it was before the first step, for initializations that change the base weights.

Without it, the checkpoints of such a run (PiSSA, OLoRA, CorDA) cannot be converted to plain LoRA.
"""

from collections.abc import Mapping

import numpy as np
from peft.tuners.lora import LoraLayer

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.prompt_record import INITIAL_FOLDER
from servable_lora.repair import arrays, inits, names
from servable_lora.repair.arrays import Array, LazyArray
from servable_lora.repair.base_weights import BaseWeights
from servable_lora.rules import Check
from servable_lora.training import live_model
from servable_lora.training.log import log_failure, logger
from servable_lora.training.run_state import RunState
from servable_lora.training.sharding.ranks import together
from servable_lora.training.upstream import LoraModel, StateDict


class _Wanted:
    """Selects the entries of a state dict that hold an adapter's LoRA weights, or its first linear layer's weight."""

    def __init__(self, model: LoraModel, adapter: str) -> None:
        path, layer = next(
            (name, module)
            for name, module in model.named_modules()
            if isinstance(module, LoraLayer) and adapter in module.lora_A
        )
        self._adapter = adapter
        self.module = keys.without_prefix(keys.without_wrappers(path))
        self.scale = layer.scaling[adapter]
        self.weight = f"{keys.PREFIX}{self.module}.base_layer.weight"

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        return names.adapter_name(name) == self._adapter or names.saved_name(name) == self.weight


def keep(training: RunState) -> None:
    """Keep each active adapter that changes the base weights. Every rank must call this before the first step."""
    model = training.info.model
    adapters = {}
    with together(training.info.settings.device):
        if not training.info.is_model_parallel:
            for name in live_model.active_adapters(model):
                if changes_base(model.peft_config[name].init_lora_weights):
                    adapters[name] = _Wanted(model, name)

    for adapter, wanted in adapters.items():
        state = training.gather(wanted)
        if training.info.settings.writes:
            with log_failure("keep the initial adapter"):
                _choose(training, adapter, wanted, state)


def _choose(training: RunState, adapter: str, wanted: _Wanted, state: StateDict) -> None:
    """Record the initial adapter: the live one at step 0, or the one that was kept on disk if the run is resumed.

    The live adapter may be a trained one, and a kept one may be from another run. So it is accepted only if adding it
    to the live weight restores the base model's weight.
    """
    info = training.info
    record = training.record
    folder = info.settings.output_dir / INITIAL_FOLDER / adapter

    weights = {names.saved_name(name): tensor.detach().float().cpu().numpy().copy() for name, tensor in state.items()}
    planned = Check(record.planned(folder, adapter), record.engines[0])
    original = BaseWeights(planned).find(wanted.weight)
    residual = weights.pop(wanted.weight)
    has_full_precision = all(tensor.element_size() >= 4 for tensor in state.values())
    tolerance = 1e-4 if has_full_precision else 1e-2

    def restores_the_base(candidate: Mapping[str, Array]) -> bool:
        a_key, b_key = keys.lora_keys(wanted.module, embedding=False)
        a = candidate.get(a_key)
        b = candidate.get(b_key)
        if original is None or a is None or b is None:
            return False
        if original.shape != residual.shape or residual.shape != (len(b), a.shape[1]):
            return False

        moved = wanted.scale * b @ a
        error = residual + moved - arrays.as_float(arrays.read(original))
        # Rounding spreads over every direction, and a wrong adapter's error lies along its own.
        error_along_b = np.linalg.norm(np.linalg.qr(b)[0].T @ error)
        error_along_a = np.linalg.norm(error @ np.linalg.qr(a.T)[0])
        return bool(error_along_b + error_along_a <= tolerance * np.linalg.norm(moved))

    if info.progress.global_step:
        kept = {}
        if (folder / SAFETENSORS_FILE).is_file():
            kept = inits.read_initial(folder)
        weights = {key: array.load() for key, array in kept.items()}

    if not restores_the_base(weights):
        logger.warning("The adapter that this run started from was not found. Its checkpoints may not be converted.")
        return

    record.initial_adapters[adapter] = {key: LazyArray.of(array) for key, array in weights.items()}
    if not info.progress.global_step:
        arrays.save(folder / SAFETENSORS_FILE, record.initial_adapters[adapter])
