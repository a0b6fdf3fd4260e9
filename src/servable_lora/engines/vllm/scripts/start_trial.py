"""Finding out whether a model that vLLM has built gets through its start with LoRA, and takes adapters afterwards.

`Trial` in `records.py` describes the result.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from vllm.lora import layers, worker_manager
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.interfaces import supports_multimodal

Shape = tuple[int, int]  # a weight's outputs and inputs

RANK = 8
_ENCODER = re.compile(r"vis(ion|ual)|audio|resampler")
_TRIED_BY_THE_DUMMY_ALONE = (
    layers.FusedMoEWithLoRA,
    layers.VocabParallelEmbeddingWithLoRA,
    layers.LogitsProcessorWithLoRA,
)
_ids = itertools.count(1_000_000)


def any_layer(name: str) -> str:
    """Replace each block number in a layer's name by `*`."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def run(worker: Any, trained_shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Try one layer of each kind. `trained_shapes` are those of transformers' model, by vLLM's names."""
    manager = worker._adapter_manager
    first_of_kind: dict[str, str] = {}
    for name in manager.modules:
        first_of_kind.setdefault(any_layer(name), name)

    stops_start = {}
    not_loaded = {}
    for kind, name in first_of_kind.items():
        with _only_layer(manager, name):
            error = _error_with_dummy(worker, manager.modules[name])
            if error:
                stops_start[kind] = error
            if not isinstance(manager.modules[name], _TRIED_BY_THE_DUMMY_ALONE):
                not_loaded[kind] = _failing_parts(manager, name, trained_shapes)

    return {
        "stops_start": stops_start,
        "not_loaded": {kind: parts for kind, parts in not_loaded.items() if parts},
        "wraps_encoder": _wraps_encoder_as_text(manager),
    }


@contextlib.contextmanager
def _only_layer(manager: Any, name: str) -> Iterator[None]:
    """Make the manager see one layer, so that an error is that layer's."""
    layer = manager.modules[name]
    mounted = [(path, module) for path, module in manager.model.named_modules() if module is layer]
    packed = {path: parts for path, parts in manager.packed_modules.items() if path == name}
    with (
        mock.patch.multiple(manager, modules={name: layer}, packed_modules=packed),
        mock.patch.object(type(manager.model), "named_modules", return_value=mounted),
    ):
        yield


def _error_with_dummy(worker: Any, layer: Any) -> str | None:
    """Add and activate the adapter of zeros that the profile run uses (v1/worker/lora_model_runner_mixin.py)."""
    create = LoRALayerWeights.create_dummy_lora_weights
    has_values = any(not weight.is_meta for weight in layer.parameters())  # as in the older Transformers back end
    device = "cpu" if has_values else "meta"

    def without_memory(name: str, inputs: int, outputs: int, rank: int, dtype: Any, *_: Any, **options: Any) -> Any:
        return create(name, inputs, outputs, rank, dtype, device, **options)

    number = next(_ids)
    try:
        with (
            mock.patch.object(LoRALayerWeights, "create_dummy_lora_weights", without_memory),
            mock.patch("vllm.lora.lora_weights.PIN_MEMORY", False, create=True),  # which needs a GPU's driver
        ):
            worker.add_dummy_lora(LoRARequest("warmup", number, "/not/a/real/path"), rank=RANK)
        worker._adapter_manager.activate_adapter(number)
    except StopIteration:  # the dummy is empty, since older releases leave lm_head out of it
        return None
    except Exception as error:
        return type(error).__name__
    finally:
        worker.remove_all_adapters()
    return None


def _failing_parts(manager: Any, name: str, trained_shapes: Mapping[str, Shape]) -> list[list[str]]:
    """Return each choice of the layer's parts whose LoRA fails to load, or lands in other rows than the whole's."""
    layer = manager.modules[name]
    parts = manager.packed_modules.get(name, [name])
    shapes = _shapes(layer, parts, trained_shapes)
    marks = {part: number for number, part in enumerate(parts, 1)}
    whole = _rows_after_loading(manager, layer, shapes, marks)

    failing = []
    for size in range(1, len(parts) + 1):
        for chosen in itertools.combinations(parts, size):
            chosen_marks = {part: marks[part] for part in chosen}
            rows = _rows_after_loading(manager, layer, shapes, chosen_marks)
            if rows is None or not _is_part_of(rows, whole, list(chosen_marks.values())):
                failing.append([part.rpartition(".")[2] for part in chosen])
    return failing


def _is_part_of(rows: torch.Tensor, whole: torch.Tensor | None, marks: list[int]) -> bool:
    if whole is None:
        return False
    is_chosen = torch.isin(whole, torch.tensor(marks, dtype=whole.dtype))
    return torch.equal(rows, whole * is_chosen)


def _shapes(layer: Any, parts: Sequence[str], trained_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shape of each part: as in transformers' model if its parts fill the layer, or else as in vLLM's."""
    inputs = layer.lora_a_stacked[0].shape[-1]
    widths = [stacked.shape[-2] for stacked in layer.lora_b_stacked]
    if len(parts) == 1:
        return {parts[0]: (sum(widths), inputs)}
    if len(parts) == len(widths):
        return {part: (width, inputs) for part, width in zip(parts, widths, strict=True)}

    shapes = {part: trained_shapes[part] for part in parts if part in trained_shapes}
    if sum(outputs for outputs, _ in shapes.values()) == sum(widths):
        return shapes
    if len(parts) > len(widths):
        return dict.fromkeys(parts, (sum(widths) // len(parts), inputs))
    first_width = sum(widths[: len(widths) - len(parts) + 1])  # as in `in_proj_qkv`, the first covers several slices
    joined_widths = [first_width, *widths[len(widths) - len(parts) + 1 :]]
    return {part: (width, inputs) for part, width in zip(parts, joined_widths, strict=True)}


def _rows_after_loading(
    manager: Any, layer: Any, shapes: Mapping[str, Shape], marks: Mapping[str, int]
) -> torch.Tensor | None:
    """Load LoRA whose lora_B holds each part's mark. Return the mark in each row of the layer, or None on an error."""
    dtype = layer.lora_b_stacked[0].dtype
    weights = {}
    for part, mark in marks.items():
        outputs, inputs = shapes[part]
        a = torch.ones(1, inputs, dtype=dtype)
        b = torch.full((outputs, 1), mark, dtype=dtype)
        weights[part] = LoRALayerWeights(part, 1, 1, a, b)

    real_slots: dict[str, Any] = {}
    for attribute in ("lora_a_stacked", "lora_b_stacked"):
        real_slots[attribute] = tuple(torch.zeros(slot.shape, dtype=dtype) for slot in getattr(layer, attribute))

    number = next(_ids)
    try:
        with mock.patch.multiple(layer, **real_slots):
            manager.add_adapter(worker_manager.LoRAModel(number, 1, weights))
            manager.activate_adapter(number)
    except Exception:
        return None
    finally:
        manager.remove_all_adapters()
    return torch.cat([slot[0, 0, :, 0] for slot in real_slots["lora_b_stacked"]])


def _wraps_encoder_as_text(manager: Any) -> bool:
    """Whether an encoder's layers are given the mapping of the text's tokens, for lack of `get_mm_mapping`."""
    if manager.supports_mm or not supports_multimodal(manager.model):
        return False
    towers = tuple(f"{name}." for name in getattr(manager.model, "_tower_model_names", ()))
    return any(name.startswith(towers) or _ENCODER.search(name) for name in manager.modules)


def joined(trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return one result for the variants of an architecture, without the entries that are empty."""
    result: dict[str, Any] = {"stops_start": {}, "not_loaded": {}, "wraps_encoder": False}
    for trial in trials:
        result["stops_start"].update(trial["stops_start"])
        result["not_loaded"].update(trial["not_loaded"])
        result["wraps_encoder"] |= trial["wraps_encoder"]
    return {key: value for key, value in result.items() if value}
