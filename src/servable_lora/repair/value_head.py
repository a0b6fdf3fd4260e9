"""Turn the value head of LLaMA-Factory's reward models into a classification head with one label."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from servable_lora.artifacts import keys
from servable_lora.artifacts.evidence import RepairKind
from servable_lora.artifacts.task import VALUE_HEAD_FILES
from servable_lora.errors import RefusalError
from servable_lora.formats.headers import read_header
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.editable import EditableAdapter
from servable_lora.rules import Conversion

_PREFIX = "v_head.summary."


def read(folder: Path, names: Iterable[str] = VALUE_HEAD_FILES) -> dict[str, LazyArray]:
    """Return the value head's weight and bias, from the first of these files that exists."""
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        return {}

    head = {}
    for key, entry in read_header(path).items():
        if key.startswith(_PREFIX):
            values = LazyArray.in_file(entry).load()
            head[key.removeprefix(_PREFIX)] = LazyArray.of(values)
    return head


def is_needed(adapter: EditableAdapter) -> bool:
    return Conversion.VALUE_HEAD in adapter.check.judgement.conversions


def add(adapter: EditableAdapter, head: Mapping[str, LazyArray]) -> None:
    if head.keys() != {"weight", "bias"} or any(0 in array.shape for array in head.values()):
        raise RefusalError(
            "The value head's weights were not saved.",
            "Under DeepSpeed ZeRO-3, train with stage3_gather_16bit_weights_on_model_save.",
        )

    adapter.tensors |= {f"{keys.PREFIX}score.{name}": array for name, array in head.items()}
    saved = adapter.check.config.modules_to_save or []
    adapter.fields |= {"task_type": "SEQ_CLS", "modules_to_save": list(dict.fromkeys([*saved, "score"]))}
    adapter.record(RepairKind.ADD_VALUE_HEAD, "Added the value head as the classification head `score`.")
