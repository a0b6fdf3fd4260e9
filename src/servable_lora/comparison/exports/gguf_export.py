"""A model in a GGUF file, as llama.cpp would load it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from servable_lora.artifacts import keys, model_config
from servable_lora.artifacts.stages import StageName
from servable_lora.comparison.exports.folder_export import RenderedPrompts
from servable_lora.comparison.exports.matrices import Matrix, as_float32, read_bytes
from servable_lora.engines.compared_model import NEUTRAL_SAMPLING, Sampling, ShownPrompt, differing_settings
from servable_lora.errors import ReadError
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.gguf_files import STOP_TOKENS_BY_NAME, GgufFile, stop_ids_in
from servable_lora.formats.token_codec import TokenCodec
from servable_lora.repair.arrays import Array

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_SAMPLING_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


class GgufWeights:
    """The tensors of a GGUF file, by their names in transformers."""

    is_rescaled = False

    def __init__(self, file: GgufFile, layers: int, head_size: int) -> None:
        import gguf  # `GgufFile` has shown that it is installed

        self._file = file
        self._head_size = head_size
        self.has_own_head = "output.weight" in file.tensors
        self.architecture = str(file.setting("general.architecture"))
        known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        if self.architecture not in known:
            raise ReadError(f"the installed gguf package does not know the architecture {self.architecture[:100]}")
        self._names = gguf.get_tensor_name_map(known[self.architecture], layers)

    def name_of(self, key: str) -> str | None:
        plain = key.replace("model.language_model.", "model.").removeprefix("language_model.")
        for candidate in (plain, f"transformer.{plain}", f"model.{plain}"):
            name = self._names.get_name(candidate, try_suffixes=(".weight", ".bias"))
            if name:
                return str(name)
        return None

    def matrix(self, name: str | None) -> Matrix | None:
        if name not in self._file.tensors:
            return None
        assert name is not None
        path, tensor = self._file.tensors[name]
        shape = tuple(int(size) for size in reversed(tensor.shape))
        if 0 in shape:
            raise ReadError(f"{name} is empty")
        row_bytes = int(tensor.n_bytes) // math.prod(shape[:-1])

        def rows(first: int, end: int) -> Array:
            raw = read_bytes(path, int(tensor.data_offset) + first * row_bytes, (end - first) * row_bytes)
            return _dequantized(raw.reshape(-1, row_bytes), tensor.tensor_type)

        bits = 8 * row_bytes / shape[-1]
        return Matrix(shape, rows, bits, group=32 if 4 <= bits < 16 else 0)

    def find(self, key: str, base: Matrix) -> Matrix | None:
        expert = keys.split_expert(key.removesuffix(".weight"))
        if expert:
            return self._expert(*expert)

        name = self.name_of(key)
        if key.endswith("lm_head.weight") and name not in self._file.tensors:
            name = "token_embd.weight"
        matrix = self.matrix(name)
        if matrix is None or name is None or "linear_attn" in key or ".ssm_" in name:  # those are stored reordered
            return None
        forms = list(self._forms(name, matrix))
        if self.architecture == "llama":
            return forms[0]
        return _nearest(forms, base)

    def _expert(self, layer: str, number: int, projection: str) -> Matrix | None:
        """One tensor holds this projection of all the layer's experts."""
        stacked = self.matrix(self.name_of(f"{layer}.{projection}.weight"))
        if stacked is None or len(stacked.shape) != 3 or number >= stacked.shape[0]:
            return None
        start = number * stacked.shape[1]
        return stacked._replace(
            shape=stacked.shape[1:], rows=lambda first, end: stacked.rows(start + first, start + end)
        )

    def _forms(self, name: str, matrix: Matrix) -> Iterator[Matrix]:
        """Yield each thing that the tensor may stand for. The converter changes some, for some architectures."""
        if self.may_be_interleaved(name):
            yield Matrix.of(self.in_trained_order(matrix.whole()), matrix.bits)._replace(group=matrix.group)
            if self.architecture == "llama":  # llama.cpp reads these in no other order
                return
        yield matrix
        if name.endswith("norm.weight") and self.architecture != "llama":  # Gemma's norms multiply by 1 + weight
            yield Matrix.of(matrix.whole() - 1, matrix.bits)
        if self.architecture == "gpt2" and len(matrix.shape) == 2:
            yield Matrix.of(np.ascontiguousarray(matrix.whole().T), matrix.bits)

    def may_be_interleaved(self, name: str) -> bool:
        return ".attn_q." in name or ".attn_k." in name

    def in_trained_order(self, values: Array) -> Array:
        """The converter interleaves the two halves of each head's rows, for llama.cpp's form of RoPE."""
        head_size = self._head_size
        if head_size % 2 or len(values) % head_size:
            return values
        by_head = values.reshape(-1, head_size // 2, 2, *values.shape[1:])
        return by_head.swapaxes(1, 2).reshape(values.shape)


def _nearest(forms: list[Matrix], base: Matrix) -> Matrix | None:
    """Return the form that is most like the base model's tensor. None if it has been made into something else."""
    start = base.rows(0, min(base.height, 64))
    distances = {}
    for number, form in enumerate(forms):
        if form.width == base.width and form.height >= len(start):
            distances[number] = float(np.linalg.norm(form.rows(0, len(start)) - start))
    if not distances or min(distances.values()) > np.linalg.norm(start) > 0:
        return None
    return forms[min(distances, key=distances.__getitem__)]


def _dequantized(raw: Array, tensor_type: Any) -> Array:
    import gguf

    if tensor_type.name in _FLOATS:
        return as_float32(raw.view(_FLOATS[tensor_type.name]))
    try:
        as_one_row = raw.reshape(1, -1)  # the package works on 16 rows at a time, which is slow
        return np.asarray(gguf.dequantize(as_one_row, tensor_type), np.float32).reshape(len(raw), -1)
    except NotImplementedError:
        raise ReadError(f"the installed gguf package does not read the type {tensor_type.name}") from None


class GgufExport:
    subject = "export"
    remedies: Mapping[StageName, str] = {
        "text": "Convert the model again, with the chat template of training in its folder.",
        "tokens": "Convert the model again, with the tokenizer of training in its folder.",
        "sampling": "Convert the model again, with the trained model's generation_config.json in its folder.",
        "stop": "Make it the eos_token in tokenizer_config.json and config.json, and convert the model again.",
    }

    def __init__(self, file: GgufFile, codec: TokenCodec | None, chats: Sequence[Chat]) -> None:
        self._file = file
        self._codec = codec
        self._tokens: list[str] = file.setting("tokenizer.ggml.tokens") or []
        special = {f"{kind}_token": self._special(kind) for kind in ("bos", "eos")}
        self._prompts = RenderedPrompts(file.setting("tokenizer.chat_template"), special, chats)

    def _special(self, kind: str) -> str:
        token_id = self._file.setting(f"tokenizer.ggml.{kind}_token_id")
        if isinstance(token_id, int) and 0 <= token_id < len(self._tokens):
            return self._tokens[token_id]
        return ""

    def other_settings(self, trained: Mapping[str, Any]) -> dict[str, Any]:
        """Only the settings that every architecture has under one name are compared."""
        architecture = self._file.setting("general.architecture")
        rope = trained.get(model_config.ROPE) or {}

        def setting(name: str) -> Any:
            return self._file.setting(f"{architecture}.{name}")

        pairs = {
            "rope_theta": (rope.get("rope_theta"), setting("rope.freq_base") or 10_000),
            "rms_norm_eps": (trained.get("rms_norm_eps"), setting("attention.layer_norm_rms_epsilon")),
            "num_attention_heads": (trained.get("num_attention_heads"), setting("attention.head_count")),
        }
        layers = setting("block_count")
        if layers and layers < trained.get("num_hidden_layers", 0):  # it may have more, for speculative decoding
            pairs["num_hidden_layers"] = (trained["num_hidden_layers"], layers)
        rope_type = rope.get("rope_type")
        if rope_type in ("default", "yarn", "linear"):
            pairs["the RoPE factor"] = (rope.get("factor", 1), setting("rope.scaling.factor") or 1)
        elif rope_type == "llama3":
            pairs["the RoPE factor"] = (rope.get("factor"), self._largest_factor("rope_freqs"))
        elif rope_type == "longrope":
            long_factor = max(rope.get("long_factor") or [1])
            pairs["the RoPE factor"] = (long_factor, self._largest_factor("rope_factors_long"))

        differing = {}
        for name, (ours, theirs) in pairs.items():
            if ours and isinstance(theirs, int | float) and not math.isclose(ours, theirs, rel_tol=1e-4):
                differing[name] = theirs
        return differing

    def _largest_factor(self, name: str) -> float:
        """These kinds of RoPE scaling are stored as a tensor, with a factor for each frequency."""
        if f"{name}.weight" not in self._file.tensors:
            return 1
        _, tensor = self._file.tensors[f"{name}.weight"]
        return float(tensor.data.max(initial=1))

    def vocabulary(self) -> Mapping[str, int] | None:
        return {token: token_id for token_id, token in enumerate(self._tokens)} or None

    def prompt(self, chat: Chat) -> ShownPrompt:
        """The ids are those of training's tokenizer, with llama.cpp's handling of the BOS."""
        shown = self._prompts.of(chat)
        if shown.text is None or self._codec is None:
            return shown

        adds_bos = self._file.setting("tokenizer.ggml.add_bos_token")
        if adds_bos is None:
            adds_bos = self._file.setting("tokenizer.ggml.model") == "llama"
        text = shown.text
        if adds_bos:
            text = self._special("bos") + text.removeprefix(self._special("bos"))
        return ShownPrompt(text, self._codec.encode(text))

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> None:
        """How a text is split depends on llama.cpp's own code."""

    def other_sampling(self, stated: Sampling) -> dict[str, float] | None:
        shown = {}
        for name in NEUTRAL_SAMPLING:
            value = self._file.setting(f"general.sampling.{_SAMPLING_NAMES.get(name, name)}")
            if value is not None:
                shown[name] = round(float(value), 6)
        differing = differing_settings(stated, {**stated, **shown})
        if not differing and stated.keys() - shown.keys():  # the server then chooses
            return None
        return differing

    def stops_at(self, token: str, token_id: int | None) -> bool:
        if token not in self._tokens:
            return False
        return token in STOP_TOKENS_BY_NAME or self._tokens.index(token) in stop_ids_in(self._file.setting)


def weights_of(file: GgufFile, settings: Mapping[str, Any]) -> GgufWeights:
    """`settings` are those of the base model's config."""
    heads = settings.get("num_attention_heads") or 1
    head_size = settings.get("head_dim") or (settings.get("hidden_size") or 1) // heads
    return GgufWeights(file, settings.get("num_hidden_layers") or settings.get("n_layer") or 256, max(head_size, 1))
