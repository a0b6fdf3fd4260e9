"""Models and adapters with real shapes. A base's values are a hole in its file, since nothing here reads them."""

import json
import math
from pathlib import Path

import numpy as np

Shapes = dict[str, tuple[int, ...]]

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


def llama_layers(config: dict) -> Shapes:
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    shared = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    block = {
        **{
            f"self_attn.{n}_proj": (rows, hidden)
            for n, rows in zip("qkvo", (hidden, shared, shared, hidden), strict=True)
        },
        **{"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)},
    }
    return {f"model.layers.{n}.{name}": block[name] for n in range(config["num_hidden_layers"]) for name in block}


def save_base(folder: Path, config: dict, layers: Shapes) -> Path:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    _save(folder / "model.safetensors", {f"{name}.weight": shape for name, shape in layers.items()}, filled=False)
    return folder


def save_adapter(folder: Path, base: Path, layers: Shapes, rank: int) -> Path:
    folder.mkdir(parents=True)
    config = {"r": rank, "lora_alpha": rank, "target_modules": "all-linear", "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    factors = {
        f"base_model.model.{name}.lora_{letter}.weight": shape
        for name, (rows, columns) in layers.items()
        for letter, shape in [("A", (rank, columns)), ("B", (rows, rank))]
    }
    _save(folder / "adapter_model.safetensors", factors, filled=True)
    return folder


def _save(path: Path, shapes: Shapes, *, filled: bool) -> None:
    header = {}
    end = 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values = (np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(values)) if filled else ():
            file.write(values[: end - start])
        file.truncate(8 + len(text) + end)
