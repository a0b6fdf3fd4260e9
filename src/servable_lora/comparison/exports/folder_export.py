"""A merged or quantized model in a folder, as transformers and vLLM would load it."""

import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts import model_config
from servable_lora.artifacts.base_model import input_embedding, read_entries, read_folder, stop_ids
from servable_lora.artifacts.stages import StageName
from servable_lora.comparison.exports.matrices import Matrix
from servable_lora.comparison.exports.quantized import read_matrices
from servable_lora.engines.compared_model import Sampling, ShownPrompt, differing_settings, sampling_in
from servable_lora.errors import ReadError
from servable_lora.formats import chat_templates
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.small_files import read_object, read_optional, read_small
from servable_lora.formats.token_codec import read_codec
from servable_lora.formats.tokenizer_files import read_tokenizer
from servable_lora.repair.base_weights import BaseWeights
from servable_lora.rules import Check

_RESCALING = (b"SmoothQuantModifier", b"AWQModifier")


class RenderedPrompts:
    """Renders a template for all conversations at once, since each rendering starts a process."""

    def __init__(self, template: str | None, variables: Mapping[str, Any], chats: Sequence[Chat]) -> None:
        self._template = template
        self._chats = list(chats)
        self._variables = variables

    def of(self, chat: Chat) -> ShownPrompt:
        if self._template is None:
            return ShownPrompt(refusal="it has no chat template")
        chats = self._chats if chat in self._chats else [chat]
        texts = chat_templates.render(self._template, self._variables, chats, str(datetime.date.today()))
        text = texts[chats.index(chat)]
        if text is None:
            return ShownPrompt(refusal="its chat template raises an error")
        return ShownPrompt(text)


class FolderExport:
    subject = "export"
    remedies: Mapping[StageName, str] = {
        "text": "Give it the chat template of training, as chat_template.jinja. `servable-lora fix --merge` does that.",
        "tokens": "Give it the tokenizer of training. `servable-lora fix --merge` does that.",
        "sampling": "Put those into its generation_config.json.",
        "stop": "Add that token's id to eos_token_id in its generation_config.json.",
    }

    def __init__(self, folder: Path, check: Check, chats: Sequence[Chat]) -> None:
        self._folder = folder
        self._check = check
        self._config = read_object(folder / "config.json")
        self._tokenizer = read_tokenizer(folder)
        self._codec = read_codec(folder)
        if self._tokenizer and self._tokenizer.error:
            raise ReadError(self._tokenizer.error)
        if self._tokenizer:
            self._prompts = RenderedPrompts(self._tokenizer.template, self._tokenizer.special_tokens, chats)

        recipe = folder / "recipe.yaml"
        self.is_rescaled = recipe.is_file() and any(name in read_small(recipe) for name in _RESCALING)

    def open_weights(self) -> None:
        quantization = self._config.get("quantization_config")
        if isinstance(quantization, dict) and quantization.get("transform_config"):
            raise ReadError("its weights are rotated, as SpinQuant and QuIP do")
        entries = read_entries(self._folder)
        if not entries:
            raise ReadError("its weights file holds no tensor")
        self._matrices = read_matrices(entries)
        self._names = BaseWeights(self._check, dict.fromkeys(self._matrices, next(iter(entries.values()))))

        is_tied = self._config.get("tie_word_embeddings")
        text_config = self._config.get("text_config")
        if is_tied is None and isinstance(text_config, dict):
            is_tied = text_config.get("tie_word_embeddings")
        if is_tied is None:
            is_tied = not any(key.endswith("lm_head.weight") for key in entries)
        self.has_own_head = not is_tied

    def find(self, key: str, base: Matrix) -> Matrix | None:
        name = key if key in self._matrices else self._names.key(key)
        if key.endswith("lm_head.weight") and not self.has_own_head:  # an engine then ignores a head in the files
            name = input_embedding(self._matrices)
        return self._matrices.get(name or "")

    def other_settings(self, trained: Mapping[str, Any]) -> dict[str, Any]:
        model = read_folder(self._folder, "")
        differing = model_config.changes(trained, model.settings)
        base = self._check.base
        is_text_model = base is not None and (base.architecture or "").endswith("ForCausalLM")
        if base and is_text_model and model.architecture not in (None, base.architecture):
            differing["the architecture"] = model.architecture
        if model.config_vocab_size not in (None, model.vocab_size):
            differing["vocab_size"] = f"{model.config_vocab_size} for an embedding of {model.vocab_size} rows"
        if model.lacks_quantized_weights:
            differing["quantization_config"] = "there although no weight is quantized"
        return differing

    def vocabulary(self) -> Mapping[str, int] | None:
        """None if only a file that is not read here has it, such as SentencePiece's."""
        if self._codec:
            return self._codec.ids
        has_other_file = self._tokenizer is not None and self._tokenizer.has_vocabulary
        if has_other_file and not (self._folder / "tokenizer.json").exists():
            return None
        return {}

    def prompt(self, chat: Chat) -> ShownPrompt:
        if self._tokenizer is None:
            return ShownPrompt(refusal="it has no tokenizer files")
        shown = self._prompts.of(chat)
        if shown.text is None:
            return shown
        ids = self.tokens(shown.text)
        if self._codec and ids:  # its tokenizer may drop characters, as the ones that the callback writes can
            return ShownPrompt(self._codec.decode(ids), ids)
        return shown

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> list[int] | None:
        if self._codec is None:
            return None
        return self._codec.encode(text, add_special_tokens=add_special_tokens)

    def other_sampling(self, stated: Sampling) -> dict[str, float]:
        return differing_settings(stated, sampling_in(read_optional(self._folder / "generation_config.json")))

    def stops_at(self, token: str, token_id: int | None) -> bool | None:
        """vLLM stops at the tokenizer's EOS token too."""
        if self._tokenizer is None:
            return None
        if self._tokenizer.eos_token == token:
            return True
        own_id = self._tokenizer.added_tokens.get(token, token_id)
        if own_id is None:
            return None
        return own_id in stop_ids(self._folder)
