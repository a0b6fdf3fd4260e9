"""From facts to checks: the evidence that can be had from the files on this machine, with no server."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import input_embedding, read_entries
from servable_lora.artifacts.evidence import SmokeResult
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import ReadError
from servable_lora.formats.headers import read_header
from servable_lora.formats.small_files import read_optional
from servable_lora.formats.stored import first_rows, is_copy, read_row
from servable_lora.formats.tokenizer_files import read_tokenizer
from servable_lora.rules import Check, EngineModel
from servable_lora.rules.check import Evidence
from servable_lora.workflows.prompts import with_prompts_compared

_UNTRAINED = 1e-12  # Llama 3's untrained rows are near 1e-21, and a trained row's largest value is above 1e-3
_ALIKE = 0.999  # as a cosine. Qwen2.5's untrained rows have 0.9999
_OTHER_TOKENS = 32


def checks_for(facts: AdapterFacts, choices: EngineChoices) -> list[Check]:
    """Return a check for each engine that was asked for, or else for each that the manifest names."""
    return checks_on(facts, choices.engines(facts.recorded_engines))


def checks_on(facts: AdapterFacts, engines: Iterable[EngineModel]) -> list[Check]:
    checks = []
    for engine in engines:
        evidence = Evidence(smoke=_recorded_smoke(facts, engine))
        checks.append(measure(Check(facts, engine, evidence)))
    return checks


def measure(check: Check) -> Check:
    """Compare the prompts. If the base model's files are within reach, also compare what needs its weights."""
    base = check.base
    if base is None or check.facts.is_export:
        return check
    check = with_prompts_compared(check)

    whole_weights = [key for key in check.tensors if ".lora_" not in key and not keys.is_head(key)]
    stop = _own_stop_token(check)
    if not (whole_weights or stop):
        return check
    base_folder = local_folder(base.id, base.revision)
    if base_folder is None:
        return check

    evidence = check.evidence
    with contextlib.suppress(OSError, ReadError):
        if whole_weights and check.adapter.weights_file:
            equals_base = _compare(check, whole_weights, check.folder / check.adapter.weights_file, base_folder)
            evidence = dataclasses.replace(evidence, equals_base=equals_base)
        if stop and _is_untrained(base_folder.absolute(), stop):
            evidence = dataclasses.replace(evidence, untrained_stop_token=stop)
    return check.with_evidence(evidence)


def _recorded_smoke(facts: AdapterFacts, engine: EngineModel) -> SmokeResult | None:
    """Return the manifest's result, if it is from this version with these flags."""
    record = facts.recorded_engines.get(engine.key)
    if record is None or record.smoke is None or record.smoke.outcome == "not-run":
        return None
    if record.version != str(engine.version) or record.args != engine.args:
        return None
    return record.smoke


def _own_stop_token(check: Check) -> str | None:
    """Return the token with which training ended an answer, if that is not the base model's EOS."""
    assert check.base is not None
    if check.facts.prompt:
        stop = check.facts.prompt.trained_stop_token
    elif check.adapter.tokenizer:
        stop = check.adapter.tokenizer.eos_token
    else:
        return None
    if stop == check.base.eos_token or not check.task.depends_on("--generation-config"):
        return None
    return stop


def _compare(check: Check, whole_weights: list[str], weights: Path, base_folder: Path) -> dict[str, bool]:
    """Return whether each of these weights in the adapter's file equals the base model's, if that has it."""
    saved = read_header(weights)
    entries = read_entries(base_folder)
    tied = None
    if check.base and check.base.tied_embeddings:
        tied = entries.get(input_embedding(entries) or "")

    def in_engine(key: str) -> tuple[str, str]:
        module, _, leaf = keys.without_prefix(key).replace(".base_layer.", ".").rpartition(".")
        return check.layers.served_name(module), leaf

    originals = {in_engine(key): entry for key, entry in entries.items()}
    same = {}
    for key in whole_weights:
        copy = saved.get(key) or saved.get(key.replace(".base_layer.", "."))
        original = originals.get(in_engine(key))
        if original is None and (keys.copied_module(key) or key.endswith("lm_head.weight")):
            original = tied
        if copy and original:
            if check.base and len(copy.shape) == 2 and check.engine.serves_embedding_rows(check.base, copy.shape[0]):
                original = first_rows(original, copy.shape[0])
            same[key] = is_copy(copy, original)
    return same


@functools.lru_cache(maxsize=8)  # every checkpoint of a run asks the same
def _is_untrained(base_folder: Path, token: str) -> bool:
    """Whether the base model's weights show that it has never learned this token."""
    tokenizer = read_tokenizer(base_folder)
    entries = read_entries(base_folder)
    embedding = entries.get(input_embedding(entries) or "")
    if tokenizer is None or embedding is None:
        return False

    head = embedding
    for name, entry in entries.items():
        if name.endswith("lm_head.weight"):
            head = entry
            break

    token_id = tokenizer.added_tokens.get(token, -1)
    row = read_row(embedding, token_id)
    if row is None:
        return False

    is_padding = head is not embedding and read_optional(base_folder / "config.json").get("pad_token_id") == token_id
    if not is_padding:  # the padding's row is zero by design
        is_near_zero = (abs(row) < _UNTRAINED).all() or not row.any()
        if is_near_zero:
            return True

    # LoRA on other layers can only move the hidden state, which cannot tell two equal rows of the head apart.
    last_id = head.shape[0] - 1
    other_ids = sorted({*tokenizer.added_tokens.values(), last_id} - {token_id})
    rows = []
    for row_id in (token_id, *other_ids[-_OTHER_TOKENS:]):
        values = read_row(head, row_id)
        if values is not None:
            rows.append(values.astype(np.float64))
    return any(rows[0] @ other > _ALIKE * np.linalg.norm(rows[0]) * np.linalg.norm(other) for other in rows[1:])
