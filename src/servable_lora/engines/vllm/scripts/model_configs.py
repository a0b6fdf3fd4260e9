"""Configs from which to build an architecture."""

import contextlib
import copy
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
import yaml
from vllm.transformers_utils import configs as vllm_configs

SETTINGS = yaml.safe_load(Path(__file__).with_name("settings.yaml").read_text())
BLOCKS = 8
# Values for what a default config leaves out, and for what a model with remote code reads from its own.
USUAL = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "layer_norm_epsilon": 1e-6,
    "hidden_act": "silu",
    "bias": False,
    "use_bias": False,
    "qkv_bias": False,
    "attention_bias": False,
    "max_window_layers": 2,
    "scale_emb": 1.0,
    "scale_depth": 1.0,
    "dim_model_base": 256,
    "model_max_length": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 256,
    "n_group": 1,
    "topk_group": 1,
}
# Values that published checkpoints have and vLLM reads, but that the config class does not declare. Each is set only
# after a build has failed without it.
ON_DEMAND = (
    USUAL
    | EXPERTS
    | {
        "block_auto_adjust_ff_dim": False,
        "block_dim": 2560,
        "block_ff_dim": 8192,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "conv_dim": 2560,
        "first_k_dense_replace": 1,
        "mla_scale_kv_lora": False,
        "mla_scale_q_lora": False,
        "moe_layer_freq": 1,
        "norm_topk_prob": True,
        "original_rope": True,
        "rope_ratio": 1,
        "rotary_dim": 64,
        "routed_scaling_factor": 1.0,
        "route_norm": True,
        "score_func": "sigmoid",
        "scoring_func": "sigmoid",
        "use_qk_norm": True,
        "use_routing_bias": True,
    }
)
OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}  # Granite's, before vLLM 0.26
LARGEST_VOCABULARY = 200_000  # above about 257,000, LoRA on `lm_head` stops the build
# Settings under which a model has other layers than by default.
VARIANTS: list[dict[str, Any]] = [
    {"q_lora_rank": None},
    {"mlp_only_layers": [0]},
    {"first_k_dense_replace": 1},
    {"enable_moe_block": True, **EXPERTS},
    {"interleave_moe_layer_step": 2},
    {"shared_intermediate_size": 256},
]


class Candidate(NamedTuple):
    config: Any
    trained_class: Any
    """transformers' model, which names the adapter's tensors. None for a model with remote code."""
    settings: dict[str, Any]
    """Its entry in `settings.yaml`. vLLM gets it after loading the config, which turns unknown parts into dicts."""

    def changed(self, changes: dict[str, Any]) -> "Candidate":
        config = copy.deepcopy(self.config)
        for part in (config, config.get_text_config()):
            for name, value in changes.items():
                setattr(part, name, value)
        return self._replace(config=config)


def candidates(architecture: str, served_class: type) -> Iterator[Candidate]:
    """Yield the configs from which the architecture might build, in the order in which to try them."""
    settings = _entries(architecture)[0]
    try:
        trained_class = getattr(transformers, architecture)
    except (AttributeError, ImportError, RuntimeError):
        trained_class = None

    config_classes: Iterable[type]
    config_classes = [trained_class.config_class] if trained_class else _by_name(architecture, served_class)
    if hasattr(transformers, settings.get("config_class", "?")):
        config_classes = [getattr(transformers, settings["config_class"])]

    for config_class in config_classes:
        for shortened, filled in itertools.product((True, False), (False, True)):
            with contextlib.suppress(Exception):
                parts = _absent_parts(config_class) if filled else {}
                config = config_class(**parts)
                config.architectures = [architecture]
                if filled:
                    config = _complete(config, is_stand_in=trained_class is None)
                if shortened:
                    config = _shorten(config)
                yield Candidate(config, trained_class, settings)


def _absent_parts(config_class: type) -> dict[str, Any]:
    """Return a default for each sub-config that the class's default config leaves out."""
    parts = {}
    for name, part_class in getattr(config_class, "sub_configs", {}).items():
        is_absent = getattr(config_class(), name, None) is None
        if is_absent and part_class is not transformers.AutoConfig:
            parts[name] = part_class()
    return parts


def _entries(architecture: str) -> list[dict[str, Any]]:
    entry = SETTINGS.get(architecture, {})
    return entry if isinstance(entry, list) else [entry]


def variants(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the candidate with its other entries in `settings.yaml`, and with each of `VARIANTS` that changes it."""
    architecture = candidate.config.architectures[0]
    for settings in _entries(architecture)[1:]:
        yield candidate._replace(settings=settings)

    for changes in VARIANTS:
        name, value = next(iter(changes.items()))
        if getattr(candidate.config.get_text_config(), name, value) != value:
            with contextlib.suppress(Exception):  # the config may refuse it
                yield candidate.changed(changes)


def mended(candidate: Candidate, error: Exception) -> Candidate | None:
    """Return the candidate with the value whose absence raised `error`, or None if we have no such value."""
    layer_types = candidate.settings.get("layer_types", ())
    unknown = str(error).strip("'")
    if unknown in layer_types and unknown in OLDER_LAYER_TYPES:
        older = [OLDER_LAYER_TYPES.get(kind, kind) for kind in layer_types]
        return candidate._replace(settings=candidate.settings | {"layer_types": older})

    missing = re.search(r"Config' object has no attribute '(\w+)'", str(error))
    if missing is None:
        return None
    name = missing[1]
    if name not in ON_DEMAND or hasattr(candidate.config.get_text_config(), name):
        return None

    value = ON_DEMAND[name]
    if name == "hidden_act":
        value = getattr(candidate.config, "hidden_activation", None) or value  # Gemma's name for it
    return candidate.changed({name: value})


def apply(settings: dict[str, Any], config: Any) -> Any:
    """Write an entry of `settings.yaml` into the config, and return the config."""
    for name, value in copy.deepcopy(settings).items():
        old = getattr(config, name, None)
        if name.endswith("_config") and isinstance(value, dict):
            stays_a_dict = value.pop("as_dict", False)
            if not stays_a_dict:
                value = apply(value, old) if isinstance(old, transformers.PretrainedConfig) else _new_part(value)
        elif name == "block_configs":
            value = [_block_config(block) for block in value]
        setattr(config, name, value)
    return config


def _block_config(block: dict[str, dict[str, Any]]) -> SimpleNamespace:
    parts = {name: SimpleNamespace(**fields) for name, fields in block.items()}
    return SimpleNamespace(**parts)


def _new_part(fields: dict[str, Any]) -> Any:
    model_type = fields.pop("model_type", None)
    part = transformers.AutoConfig.for_model(model_type) if model_type else transformers.PretrainedConfig()
    return apply(fields | {"dtype": torch.bfloat16}, part)


def _by_name(architecture: str, served_class: type) -> Iterator[type]:
    """Yield the config classes that are named after the architecture or vLLM's classes for it, and then Llama's."""
    class_names = [base.__name__ for base in served_class.__mro__]
    for name in dict.fromkeys([architecture, *class_names]):
        stem = re.sub(r"(For[A-Z]\w+|(LMHead|Embedding)?Model)$", "", name)
        if stem in ("", "Module"):
            continue
        for package in (vllm_configs, transformers):
            with contextlib.suppress(AttributeError, ImportError, RuntimeError):
                yield getattr(package, f"{stem}Config")
    yield transformers.LlamaConfig


def _shorten(config: Any) -> Any:
    """Give the config fewer blocks, so that it builds faster. Keep enough for each kind of block to occur."""
    text = config.get_text_config()
    vocab_size = vars(text).get("vocab_size") or 0
    if vocab_size > LARGEST_VOCABULARY:
        text.vocab_size = LARGEST_VOCABULARY

    sub_configs = [value for value in vars(config).values() if isinstance(value, transformers.PretrainedConfig)]
    for part in [config, *sub_configs]:
        for count_field in ("num_hidden_layers", "depth"):
            _drop_blocks(vars(part), count_field)
    return config


def _drop_blocks(fields: dict[str, Any], count_field: str) -> None:
    """Lower the number of blocks, and shorten each field that has one item for each block."""
    blocks = fields.get(count_field)
    if not isinstance(blocks, int) or blocks <= BLOCKS:
        return

    per_block = {}
    kept = BLOCKS
    for name, value in fields.items():
        if isinstance(value, list | str) and len(value) == blocks:
            per_block[name] = value
            blocks_for_every_kind = max(value.index(kind) for kind in value) + 1
            kept = max(kept, blocks_for_every_kind)

    fields[count_field] = kept
    for name, value in per_block.items():
        fields[name] = value[:kept]


def _complete(config: Any, is_stand_in: bool) -> Any:
    """Fill in the fields that the config declares and leaves empty. A stand-in also gets the `USUAL` that it lacks."""
    text = config.get_text_config()
    for name, value in (USUAL | EXPERTS).items():
        is_wanted = name in vars(text) or (is_stand_in and name in USUAL)
        with contextlib.suppress(Exception):  # some are read-only, and some differ from layer to layer
            if not getattr(text, name, None) and is_wanted:
                setattr(text, name, value)
    return config
