"""What a manifest records about the tokenizer and the libraries."""

import hashlib
import json
import platform
import sys
from importlib import metadata
from typing import Any

from servable_lora.manifest import TokenizerRecord

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "trl", "deepspeed", "llamafactory", "bitsandbytes")


def tokenizer_record(tokenizer: Any) -> TokenizerRecord:
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    return TokenizerRecord(
        vocabulary_sha256=_sha256(json.dumps(sorted(tokenizer.get_vocab().items()))),
        chat_template_sha256=_sha256(template) if template else None,
        eos_token=tokenizer.eos_token,
    )


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("servable-lora", *(name for name in _LIBRARIES if name in sys.modules)):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue  # run from a source folder
    return versions


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
