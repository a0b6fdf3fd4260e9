"""Write a merged model's config, tokenizer and template."""

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from servable_lora.artifacts import model_config
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.errors import ReadError
from servable_lora.formats.small_files import read_object, read_optional
from servable_lora.formats.tokenizer_files import FILES, TEMPLATE_FILE, read_tokenizer, rewrite_for_transformers_4
from servable_lora.rules import Check

_SMALL_FILE = re.compile(
    r"(?!adapter_config|servable_manifest|.*\.index\.json).*\.(json|jinja|txt|model|tiktoken|py)|LICENSE.*"
)


def write(check: Check, base: Path, out: Path, *, vocab_size: int | None, untied: bool, dtype: str | None) -> None:
    for path in base.iterdir():
        if _SMALL_FILE.fullmatch(path.name) and path.is_file():
            shutil.copyfile(path, out / path.name)

    # The callback's record says what training used. Without one, the tokenizer saved with the adapter stands for it.
    tokenizer_folder = check.folder
    if check.facts.prompt:
        tokenizer_folder = check.folder / SERVING_FOLDER
    _use_trained_tokenizer(tokenizer_folder, out)
    with contextlib.suppress(ReadError):  # `unreadable-tokenizer` reports that
        rewrite_for_transformers_4(out)

    _update_config(check, out, vocab_size=vocab_size, untied=untied, dtype=dtype)
    _update_generation_config(check, out)


def _update_config(check: Check, out: Path, *, vocab_size: int | None, untied: bool, dtype: str | None) -> None:
    config = read_object(out / "config.json")
    for section in (config, config.get("text_config") or {}):
        if untied:
            section["tie_word_embeddings"] = False
        if vocab_size and "vocab_size" in section:
            section["vocab_size"] = vocab_size
        if dtype:
            for name in section.keys() & {"dtype", "torch_dtype"}:
                section[name] = dtype

    text_config = config.get("text_config") or config
    overrides = model_config.settings(check.facts.config_overrides)
    if model_config.ROPE in overrides and model_config.ROPE not in text_config:
        # The config is in transformers 4's form.
        rope = overrides.pop(model_config.ROPE)
        overrides["rope_scaling"] = rope
        if "rope_theta" in rope:
            overrides["rope_theta"] = rope.pop("rope_theta")
    text_config |= overrides
    if check.engine.needs_transformers_4:
        _add_older_rope_settings(text_config)
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _add_older_rope_settings(config: dict[str, Any]) -> None:
    """Repeat `rope_parameters` under the names that transformers 4 reads. Settings by kind of layer have none."""
    rope = config.get(model_config.ROPE)
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return
    config["rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope


def _update_generation_config(check: Check, out: Path) -> None:
    """Use the generation config that the callback wrote, or else add the trained stop token to the base model's."""
    tokenizer = read_tokenizer(out)
    path = out / "generation_config.json"
    if check.facts.prompt and "--generation-config" in check.facts.prompt.flags:
        shutil.copyfile(check.folder / SERVING_FOLDER / path.name, path)
        return
    if not (check.base and tokenizer):
        return

    stop_id = tokenizer.added_tokens.get(tokenizer.eos_token or "")
    if stop_id is not None and tokenizer.eos_token != check.base.eos_token:
        stop_ids = list(dict.fromkeys([stop_id, *check.base.stop_ids]))
        generation_config = {**read_optional(path), "eos_token_id": stop_ids}
        path.write_text(json.dumps(generation_config, indent=2) + "\n")


def _use_trained_tokenizer(folder: Path, out: Path) -> None:
    """Copy the trained tokenizer's files, and remove the base model's that transformers or vLLM would prefer."""
    trained = read_tokenizer(folder)
    if trained is None:
        return

    stale = []
    if trained.templates:
        stale += [TEMPLATE_FILE, "chat_template.json"]
    if trained.has_vocabulary:
        stale += ["tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
    for name in stale:
        (out / name).unlink(missing_ok=True)

    for name in FILES:
        if (folder / name).is_file():
            shutil.copyfile(folder / name, out / name)
