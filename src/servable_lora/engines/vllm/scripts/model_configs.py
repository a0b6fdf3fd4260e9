"""Configs from which to build an architecture."""

import contextlib
import copy
import itertools
import re
from collections.abc import Iterator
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
# What published checkpoints have and vLLM reads, but the config class does not declare. Given only when it is missed.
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
    """In the order in which to try them."""
    settings = _entries(architecture)[0]
    try:
        trained_class = getattr(transformers, architecture)
    except (AttributeError, ImportError, RuntimeError):
        trained_class = None
    own = [trained_class.config_class] if trained_class else _by_name(architecture, served_class)
    for config_class in [getattr(transformers, settings["config_class"])] if "config_class" in settings else own:
        for shortened, filled in itertools.product((True, False), (False, True)):
            with contextlib.suppress(Exception):
                parts = getattr(config_class, "sub_configs", {}) if filled else {}
                absent = {name for name in parts if getattr(config_class(), name, None) is None}
                config = config_class(**{n: parts[n]() for n in absent if parts[n] is not transformers.AutoConfig})
                config.architectures = [architecture]
                config = _complete(config, trained_class is None) if filled else config
                yield Candidate(_shorten(config) if shortened else config, trained_class, settings)


def _entries(architecture: str) -> list[dict[str, Any]]:
    entry = SETTINGS.get(architecture, {})
    return entry if isinstance(entry, list) else [entry]


def variants(candidate: Candidate) -> Iterator[Candidate]:
    yield from (candidate._replace(settings=each) for each in _entries(candidate.config.architectures[0])[1:])
    for changes in VARIANTS:
        name, value = next(iter(changes.items()))
        if getattr(candidate.config.get_text_config(), name, value) != value:
            with contextlib.suppress(Exception):  # the config may refuse it
                yield candidate.changed(changes)


def mended(candidate: Candidate, error: Exception) -> Candidate | None:
    """With the value whose absence raised `error`. None if that is not one that we have."""
    missed, config = re.search(r"Config' object has no attribute '(\w+)'", str(error)), candidate.config
    if missed is None or missed[1] not in ON_DEMAND or hasattr(config.get_text_config(), missed[1]):
        return None
    own = {"hidden_act": getattr(config, "hidden_activation", None)}  # Gemma's name for it
    return candidate.changed({missed[1]: own.get(missed[1]) or ON_DEMAND[missed[1]]})


def apply(settings: dict[str, Any], config: Any) -> Any:
    for name, value in copy.deepcopy(settings).items():
        old = getattr(config, name, None)
        if name.endswith("_config") and isinstance(value, dict) and not value.pop("as_dict", False):
            value = apply(value, old) if isinstance(old, transformers.PretrainedConfig) else _new_part(value)
        elif name == "block_configs":
            value = [SimpleNamespace(**{part: SimpleNamespace(**v) for part, v in each.items()}) for each in value]
        setattr(config, name, value)
    return config


def _new_part(fields: dict[str, Any]) -> Any:
    kind = fields.pop("model_type", None)
    part = transformers.AutoConfig.for_model(kind) if kind else transformers.PretrainedConfig()
    return apply(fields | {"dtype": torch.bfloat16}, part)


def _by_name(architecture: str, served_class: type) -> Iterator[type]:
    for name in dict.fromkeys([architecture, *(each.__name__ for each in served_class.__mro__)]):
        stem = re.sub(r"(For[A-Z]\w+|(LMHead|Embedding)?Model)$", "", name)
        for home in (vllm_configs, transformers) if stem not in ("", "Module") else ():
            with contextlib.suppress(AttributeError, ImportError, RuntimeError):
                yield getattr(home, f"{stem}Config")
    yield transformers.LlamaConfig


def _shorten(config: Any) -> Any:
    """Fewer blocks build faster. Keep enough for each kind of block to occur."""
    text = config.get_text_config()
    if (vars(text).get("vocab_size") or 0) > LARGEST_VOCABULARY:
        text.vocab_size = LARGEST_VOCABULARY
    parts = [config, *(part for part in vars(config).values() if isinstance(part, transformers.PretrainedConfig))]
    for part, field in itertools.product(parts, ("num_hidden_layers", "depth")):
        blocks = vars(part).get(field)
        if not isinstance(blocks, int) or blocks <= BLOCKS:
            continue
        lists = {
            name: value for name, value in vars(part).items() if isinstance(value, list | str) and len(value) == blocks
        }
        kept = max([BLOCKS, *(value.index(kind) + 1 for value in lists.values() for kind in value)])
        vars(part).update({field: kept, **{name: value[:kept] for name, value in lists.items()}})
    return config


def _complete(config: Any, is_stand_in: bool) -> Any:
    text = config.get_text_config()
    for name, value in (USUAL | EXPERTS).items():
        declared = name in vars(text)
        with contextlib.suppress(Exception):  # some are read-only, and some differ from layer to layer
            if not getattr(text, name, None) and (declared or (is_stand_in and name in USUAL)):
                setattr(text, name, value)
    return config
