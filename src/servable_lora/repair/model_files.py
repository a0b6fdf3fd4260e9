"""A merged model's config, tokenizer and template."""

import json
import re
import shutil
from pathlib import Path

from servable_lora.artifacts import model_config
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.formats.small_files import read_object, read_optional
from servable_lora.formats.tokenizer_files import FILES, TEMPLATE_FILE, read_tokenizer
from servable_lora.rules import CheckInput, Target

_SMALL_FILE = re.compile(
    r"(?!adapter_config|servable_manifest|.*\.index\.json).*\.(json|jinja|txt|model|tiktoken|py)|LICENSE.*"
)


def write(
    check: CheckInput[Target], base: Path, out: Path, *, vocab_size: int | None, untied: bool, dtype: str | None
) -> None:
    for path in base.iterdir():
        if _SMALL_FILE.fullmatch(path.name) and path.is_file():
            shutil.copyfile(path, out / path.name)
    # The callback's record says what training used. Without one, the tokenizer saved with the adapter stands for it.
    _use_trained_tokenizer(check.folder / SERVING_FOLDER if check.prompt else check.folder, out)

    config = read_object(out / "config.json")
    for section in (config, config.get("text_config") or {}):
        section |= {"tie_word_embeddings": False} if untied else {}
        section |= {"vocab_size": vocab_size} if vocab_size and "vocab_size" in section else {}
        section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype) if dtype else {}
    text, overrides = config.get("text_config") or config, model_config.settings(check.config_overrides)
    if model_config.ROPE in overrides and model_config.ROPE not in text:  # the config is in transformers 4's form
        rope = overrides["rope_scaling"] = overrides.pop(model_config.ROPE)
        overrides |= {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
    text |= overrides
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    tokenizer, path = read_tokenizer(out), out / "generation_config.json"
    stop = tokenizer.added_tokens.get(tokenizer.eos_token or "") if tokenizer else None
    if check.prompt and "--generation-config" in check.prompt.flags:
        shutil.copyfile(check.folder / SERVING_FOLDER / path.name, path)
    elif check.base and tokenizer and stop is not None and tokenizer.eos_token != check.base.eos_token:
        stops = list(dict.fromkeys([stop, *check.base.stop_ids]))
        path.write_text(json.dumps({**read_optional(path), "eos_token_id": stops}, indent=2) + "\n")


def _use_trained_tokenizer(folder: Path, out: Path) -> None:
    """Take away the base model's files that transformers or vLLM would prefer to the trained ones."""
    if (trained := read_tokenizer(folder)) is None:
        return
    stale = [TEMPLATE_FILE, "chat_template.json"] if trained.templates else []
    if trained.has_vocabulary:
        stale += ["tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
    for name in stale:
        (out / name).unlink(missing_ok=True)
    for name in (name for name in FILES if (folder / name).is_file()):
        shutil.copyfile(folder / name, out / name)
