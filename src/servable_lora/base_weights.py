"""The few questions that need the base's values. They are answered only where its weights are on this machine."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from servable_lora.errors import ReadError
from servable_lora.model import keys
from servable_lora.model.base import input_embedding, read_entries
from servable_lora.model.entries import is_copy, read_row
from servable_lora.model.headers import read_header
from servable_lora.model.sources import local_folder
from servable_lora.model.tokenizer import read_tokenizer
from servable_lora.rules import Case

_BLANK = 1e-12  # Llama 3's untrained rows are near 1e-21, and a trained row's largest value is above 1e-3


def examine(case: Case, folder: Path | None) -> Case:
    """Add the answers to the case. `folder` is the adapter's, if it has been saved."""
    if case.base is None:
        return case
    copies = {key: module for key in case.tensors if (module := keys.copied_module(key))}
    stop = case.prompt.stop_token if case.prompt else case.adapter.tokenizer and case.adapter.tokenizer.eos_token
    stop = None if stop == case.base.eos_token else stop
    if not (copies or stop) or (base_folder := local_folder(case.base.id, case.base.revision)) is None:
        return case
    with contextlib.suppress(OSError, ReadError):
        if copies and folder and case.adapter.weights_file:
            same = _compare(case, copies, folder / case.adapter.weights_file, base_folder)
            case = dataclasses.replace(case, true_copies=same)
        if stop and _is_blank(base_folder.absolute(), stop):
            case = dataclasses.replace(case, blank_stop_token=stop)
    return case


def _compare(case: Case, copies: dict[str, str], weights: Path, base_folder: Path) -> dict[str, bool]:
    saved, originals = read_header(weights), read_entries(base_folder)
    tied = originals.get(input_embedding(originals) or "") if case.base and case.base.tied_embeddings else None
    return {
        key: is_copy(saved[key], original)
        for key, module in copies.items()
        if key in saved
        and (original := originals.get(f"{case.base_modules.get(case.served_name(module))}.weight", tied))
    }


@functools.lru_cache(maxsize=8)  # every checkpoint of a run asks the same
def _is_blank(base_folder: Path, token: str) -> bool:
    tokenizer, entries = read_tokenizer(base_folder), read_entries(base_folder)
    embedding = entries.get(input_embedding(entries) or "")
    row = read_row(embedding, tokenizer.added_tokens.get(token, -1)) if tokenizer and embedding else None
    return row is not None and bool((abs(row) < _BLANK).all() or not row.any())
