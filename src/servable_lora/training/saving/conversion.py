"""Reading a saved adapter back, and writing a converted copy if the engine needs another form than resuming does."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from servable_lora.artifacts.adapter import Adapter, read_back
from servable_lora.artifacts.evidence import Repair
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError, RefusalError
from servable_lora.repair import inits, names, recovery, stack, value_head
from servable_lora.repair.arrays import LazyArray, as_float
from servable_lora.repair.convert import convert
from servable_lora.repair.editable import EditableAdapter
from servable_lora.rules.judging import conversions_for, errors_on_any
from servable_lora.rules.tensor_rules import zero_update
from servable_lora.storage import atomic
from servable_lora.training.log import log_failure
from servable_lora.training.run_record import RunRecord
from servable_lora.workflows.base_values import with_base_values

_OTHER_BASE = ReadError("PEFT converted it for the original model, and this run has only seen PiSSA's residual model")
_OTHER_INITIAL = RefusalError(
    "PEFT converted it against an adapter that may not be the one that this run started from.",
    "Serve the run's output folder or a checkpoint, which the callback has converted.",
)


def read_in_servable_form(
    record: RunRecord, folder: Path, name: str, converted_against: Path | None, head: Mapping[str, LazyArray]
) -> Check:
    """`head` is the value head of a reward model."""
    initial = record.initial_adapters.get(name)
    converted = converted_against is not None and initial is not None and _holds(converted_against, initial)
    saved = read_as_saved(record, folder, name, converted=converted)
    if converted_against is not None and not converted:
        if changes_base(record.inits.get(name)):
            return saved.updated(refusal=_OTHER_INITIAL)
        return saved.updated(base=None, base_error=_OTHER_BASE, fingerprint={}, base_weights=None, recorded_base=None)
    with log_failure(f"convert {folder}"):
        return _converted(record, saved, name, head)
    return saved


def read_as_saved(record: RunRecord, folder: Path, name: str, *, converted: bool = False) -> Check:
    adapter = _read(record, folder)
    converted = converted or _is_converted(adapter, record.initial_adapters.get(name), folder)
    return with_base_values(record.check_input(folder, adapter, name, converted=converted))


def _is_converted(adapter: Adapter, initial: Mapping[str, LazyArray] | None, folder: Path) -> bool:
    """Unsloth converts LoRA-GA to plain LoRA as it saves: each pair is followed by minus the initial one."""
    if not (initial and adapter.config and adapter.weights_file) or adapter.config.init_lora_weights is not True:
        return False
    saved = inits.read_initial(folder)
    linear = [pair for pair in adapter.pairs if not pair.embedding and pair.is_matrices]
    for pair in linear:
        if not all(key in initial for key in pair.keys):
            return False
        a, b = (as_float(saved[key].load()) for key in pair.keys)
        first_a, first_b = (as_float(initial[key].load()) for key in pair.keys)
        rank = len(first_a)
        if len(a) != 2 * rank or not (np.array_equal(a[rank:], first_a) and np.array_equal(b[:, rank:], -first_b)):
            return False
    return bool(linear)


def _holds(folder: Path, initial: Mapping[str, LazyArray]) -> bool:
    """On resuming, LLaMA-Factory saves the resumed adapter as the initial one, which loses all training before."""
    return all(array.equals(initial.get(key, array)) for key, array in inits.read_initial(folder).items())


def _read(record: RunRecord, folder: Path) -> Adapter:
    for file, content in record.prompt_files.items():
        atomic.write(folder / file, content)
    return read_back(folder, record.prompt_files)


def _converted(record: RunRecord, saved: Check, name: str, head: Mapping[str, LazyArray]) -> Check:
    """The trainer's files stay, for resuming. The copy goes two levels down, where `Trainer` does not load it."""
    if not (saved.adapter.config and saved.adapter.tensors and saved.base):
        return saved
    has_other_form = saved.layers.has_other_expert_layout or any(map(conversions_for, saved.on_each()))
    if not (record.earlier or has_other_form or (errors_on_any(saved) and names.moves(saved))):
        return saved
    repairs: list[Repair] = []
    fields = recovery.read_fields(saved.folder, None, repairs)
    adapter = EditableAdapter(saved, fields, recovery.read_tensors(saved.folder, saved.adapter, None, repairs), repairs)
    try:
        stack.join(adapter, record.earlier, record.initial_adapters.get(name))
        if value_head.is_needed(adapter):
            value_head.add(adapter, head)
        convert(adapter, record.initial_adapters.get(name))
    except RefusalError as error:
        return saved.updated(refusal=error.with_traceback(None))
    if not repairs or any(not (e.rule.server_setting or e.rule is zero_update) for e in errors_on_any(adapter.check)):
        return saved
    adapter.save(folder := saved.folder / SERVING_FOLDER / name)
    return with_base_values(
        adapter.source.updated(folder=folder, adapter=_read(record, folder), repairs=tuple(repairs))
    )
