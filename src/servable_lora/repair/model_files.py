"""A merged model's config, tokenizer and template."""

import json
import re
import shutil
from pathlib import Path

from servable_lora.model.files import read_object
from servable_lora.model.prompt import SERVING_FOLDER
from servable_lora.model.tokenizer import FILES, TEMPLATE_FILE, read_tokenizer
from servable_lora.rules import Case

_SMALL_FILE = re.compile(
    r"(?!adapter_config|servable_manifest|.*\.index\.json).*\.(json|jinja|txt|model|tiktoken|py)|LICENSE.*"
)


def write(case: Case, adapter: Path, base: Path, out: Path, *, vocab_size: int | None, untied: bool) -> None:
    for path in base.iterdir():
        if _SMALL_FILE.fullmatch(path.name) and path.is_file():
            shutil.copyfile(path, out / path.name)
    # The callback's record says what training used. Without one, the tokenizer saved with the adapter stands for it.
    _lay_over(adapter / SERVING_FOLDER if case.prompt else adapter, out)

    config = read_object(out / "config.json")
    for section in (config, config.get("text_config") or {}):
        section |= {"tie_word_embeddings": False} if untied else {}
        section |= {"vocab_size": vocab_size} if vocab_size and "vocab_size" in section else {}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    tokenizer, path = read_tokenizer(out), out / "generation_config.json"
    stop = tokenizer.added_tokens.get(tokenizer.eos_token or "") if tokenizer else None
    if case.prompt and "--generation-config" in case.prompt.flags:
        shutil.copyfile(adapter / SERVING_FOLDER / path.name, path)
    elif case.base and tokenizer and stop is not None and tokenizer.eos_token != case.base.eos_token:
        generation = read_object(path) if path.exists() else {}
        stops = list(dict.fromkeys([stop, *case.base.stop_ids]))
        path.write_text(json.dumps({**generation, "eos_token_id": stops}, indent=2) + "\n")


def _lay_over(folder: Path, out: Path) -> None:
    """Take away the base's files that transformers or vLLM would prefer to the trained ones."""
    if (trained := read_tokenizer(folder)) is None:
        return
    stale = [TEMPLATE_FILE, "chat_template.json"] if trained.templates else []
    if trained.has_vocabulary:
        stale += ["tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
    for name in stale:
        (out / name).unlink(missing_ok=True)
    for name in (name for name in FILES if (folder / name).is_file()):
        shutil.copyfile(folder / name, out / name)
