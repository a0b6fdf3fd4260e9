"""The checks that need more of the base model than its shapes. Each is made only if the files are within reach."""

import contextlib
import functools
from pathlib import Path

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import input_embedding, read_entries
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError
from servable_lora.formats.headers import read_header
from servable_lora.formats.small_files import read_optional
from servable_lora.formats.stored import is_copy, read_row
from servable_lora.formats.tokenizer_files import read_tokenizer
from servable_lora.workflows.prompts import with_prompts

_UNTRAINED = 1e-12  # Llama 3's untrained rows are near 1e-21, and a trained row's largest value is above 1e-3
_ALIKE = 0.999  # as a cosine. Qwen2.5's untrained rows have 0.9999
_OTHER_TOKENS = 32


def with_base_values(check: Check) -> Check:
    if check.base is None:
        return check
    check = with_prompts(check)
    assert check.base is not None
    copies = [key for each in check.on_each() for key in each.tensors if ".lora_" not in key and not keys.is_head(key)]
    saved = check.adapter.tokenizer
    stop = check.prompt.trained_stop_token if check.prompt else saved and saved.eos_token
    stop = None if stop == check.base.eos_token or not check.task.depends_on("--generation-config") else stop
    if not (copies or stop) or (base_folder := local_folder(check.base.id, check.base.revision)) is None:
        return check
    with contextlib.suppress(OSError, ReadError):
        if copies and check.adapter.weights_file:
            same = _compare(check, copies, check.folder / check.adapter.weights_file, base_folder)
            check = check.updated(equals_base=same)
        if stop and _is_untrained(base_folder.absolute(), stop):
            check = check.updated(untrained_stop_token=stop)
    return check


def _compare(check: Check, copies: list[str], weights: Path, base_folder: Path) -> dict[str, bool]:
    """Whether each of these whole weights in the adapter's file equals the base model's, if that has it."""
    saved, entries, layers = read_header(weights), read_entries(base_folder), check.layers
    tied = entries.get(input_embedding(entries) or "") if check.base and check.base.tied_embeddings else None

    def in_engine(key: str) -> tuple[str, str]:
        module, _, leaf = keys.without_prefix(key).replace(".base_layer.", ".").rpartition(".")
        return layers.served_name(module), leaf

    originals = {in_engine(key): entry for key, entry in entries.items()}
    same = {}
    for key in copies:
        copy = saved.get(key) or saved.get(key.replace(".base_layer.", "."))
        is_embedding = keys.copied_module(key) or key.endswith("lm_head.weight")
        original = originals.get(in_engine(key), tied if is_embedding else None)
        if copy and original:
            same[key] = is_copy(copy, original)
    return same


@functools.lru_cache(maxsize=8)  # every checkpoint of a run asks the same
def _is_untrained(base_folder: Path, token: str) -> bool:
    tokenizer, entries = read_tokenizer(base_folder), read_entries(base_folder)
    embedding = entries.get(input_embedding(entries) or "")
    head = next((entry for name, entry in entries.items() if name.endswith("lm_head.weight")), embedding)
    number = tokenizer.added_tokens.get(token, -1) if tokenizer else -1
    if not (tokenizer and embedding and head) or (row := read_row(embedding, number)) is None:
        return False
    is_padding = head is not embedding and read_optional(base_folder / "config.json").get("pad_token_id") == number
    if not is_padding and ((abs(row) < _UNTRAINED).all() or not row.any()):  # the padding's row is zero by design
        return True
    # LoRA on other layers can only move the hidden state, which cannot tell two equal rows of the head apart.
    others = sorted({*tokenizer.added_tokens.values(), head.shape[0] - 1} - {number})[-_OTHER_TOKENS:]
    rows = [found.astype(np.float64) for n in (number, *others) if (found := read_row(head, n)) is not None]
    return any(rows[0] @ other > _ALIKE * np.linalg.norm(rows[0]) * np.linalg.norm(other) for other in rows[1:])
