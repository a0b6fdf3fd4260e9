"""Reading a saved adapter back, and writing a converted copy if the engine needs another form than resuming does."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from servable_lora.artifacts.adapter import Adapter, read_back
from servable_lora.artifacts.evidence import Repair
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.errors import ReadError, RefusalError
from servable_lora.repair import inits, names, recovery, stack, value_head
from servable_lora.repair.arrays import LazyArray, as_float
from servable_lora.repair.convert import convert
from servable_lora.repair.editable import EditableAdapter
from servable_lora.rules import Check
from servable_lora.rules.check import errors_on_any
from servable_lora.rules.tensor_rules import zero_update
from servable_lora.storage import atomic
from servable_lora.training.log import log_failure
from servable_lora.training.run_record import RunRecord
from servable_lora.workflows.measuring import measure

_OTHER_BASE = ReadError("PEFT converted it for the original model, and this run has only seen PiSSA's residual model")
_OTHER_INITIAL = RefusalError(
    "PEFT converted it against an adapter that may not be the one that this run started from.",
    "Serve the run's output folder or a checkpoint, which the callback has converted.",
)


def read_in_servable_form(
    record: RunRecord, folder: Path, name: str, converted_against: Path | None, head: Mapping[str, LazyArray]
) -> list[Check]:
    """Return the adapter's check on each engine, after any conversion. `head` is the value head of a reward model."""
    initial = record.initial_adapters.get(name)
    is_converted = converted_against is not None and initial is not None and _holds(converted_against, initial)
    facts = read_as_saved(record, folder, name, converted=is_converted)
    saved = record.checks_of(facts)

    if converted_against is not None and not is_converted:
        if changes_base(record.inits.get(name)):
            return [check.with_refusal(_OTHER_INITIAL) for check in saved]
        without_base = dataclasses.replace(
            facts, base=None, base_error=_OTHER_BASE, fingerprint={}, base_weights=None, recorded_base=None
        )
        return [check.with_facts(without_base) for check in saved]

    with log_failure(f"convert {folder}"):
        if _needs_conversion(record, saved):
            return _converted(record, saved, name, head)
    return saved


def read_as_saved(record: RunRecord, folder: Path, name: str, *, converted: bool = False) -> AdapterFacts:
    adapter = _read(record, folder)
    converted = converted or _is_converted(adapter, record.initial_adapters.get(name), folder)
    return record.facts_of(folder, adapter, name, converted=converted)


def _is_converted(adapter: Adapter, initial: Mapping[str, LazyArray] | None, folder: Path) -> bool:
    """Whether the adapter was converted to plain LoRA as it was saved.

    Unsloth does that with LoRA-GA: each trained pair is followed by the initial pair, whose B is negated.
    """
    if not (initial and adapter.config and adapter.weights_file):
        return False
    if adapter.config.init_lora_weights is not True:
        return False

    saved = inits.read_initial(folder)
    linear_pairs = [pair for pair in adapter.pairs if not pair.embedding and pair.is_matrices]
    for pair in linear_pairs:
        if not all(key in initial for key in pair.keys):
            return False
        a, b = (as_float(saved[key].load()) for key in pair.keys)
        initial_a, initial_b = (as_float(initial[key].load()) for key in pair.keys)
        rank = len(initial_a)
        if len(a) != 2 * rank:
            return False
        ends_with_initial = np.array_equal(a[rank:], initial_a) and np.array_equal(b[:, rank:], -initial_b)
        if not ends_with_initial:
            return False
    return bool(linear_pairs)


def _holds(folder: Path, initial: Mapping[str, LazyArray]) -> bool:
    """Whether the folder holds the adapter that this run started from.

    On resuming, LLaMA-Factory saves the resumed adapter as the initial one. A conversion against that loses all
    earlier training.
    """
    return all(array.equals(initial.get(key, array)) for key, array in inits.read_initial(folder).items())


def _read(record: RunRecord, folder: Path) -> Adapter:
    for file, content in record.prompt.files.items():
        atomic.write(folder / file, content)
    return read_back(folder, record.prompt.files)


def _needs_conversion(record: RunRecord, saved: list[Check]) -> bool:
    first = saved[0]
    if not (first.adapter.config and first.adapter.tensors and first.base):
        return False
    if record.earlier or first.layers.has_other_expert_layout:
        return True
    if any(check.judgement.conversions for check in saved):
        return True
    return bool(errors_on_any(saved) and names.moves(first))


def _converted(record: RunRecord, saved: list[Check], name: str, head: Mapping[str, LazyArray]) -> list[Check]:
    """Write a converted copy and return its checks. If no copy is written, return the checks of the saved adapter.

    The trainer's files stay, for resuming. The copy goes two folders down, where `Trainer` does not load it.
    """
    facts = saved[0].facts
    repairs: list[Repair] = []
    fields = recovery.read_fields(facts.folder, None, repairs)
    tensors = recovery.read_tensors(facts.folder, facts.adapter, None, repairs)
    adapter = EditableAdapter(saved, fields, tensors, repairs)
    try:
        stack.join(adapter, record.earlier, record.initial_adapters.get(name))
        if value_head.is_needed(adapter):
            value_head.add(adapter, head)
        convert(adapter, record.initial_adapters.get(name))
    except RefusalError as error:
        return [check.with_refusal(error.with_traceback(None)) for check in saved]

    if not repairs:
        return saved
    for remaining in errors_on_any(adapter.checks):
        if not (remaining.rule.server_setting or remaining.rule is zero_update):
            return saved

    folder = facts.folder / SERVING_FOLDER / name
    adapter.save(folder)
    written = dataclasses.replace(adapter.facts, folder=folder, adapter=_read(record, folder), repairs=tuple(repairs))
    return [measure(check.with_facts(written)) for check in adapter.found]
