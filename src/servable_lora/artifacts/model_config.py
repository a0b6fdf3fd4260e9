"""The settings of a model's config that decide what it computes."""

import re
from collections.abc import Mapping
from typing import Any

ROPE = "rope_parameters"
LENGTH = "max_position_embeddings"

# Trainers change these freely. They are about training, generation or bookkeeping, or another rule compares them.
_IRRELEVANT = re.compile(
    r"_.*|.*(drop|_token_id|_token_index|_version|loss|dtype|jitter|initializer|init_|checkpoint|label).*|.*_noise"
    r"|(output|return|unsloth|use_flash|summary|cache|vocab)_.*|use_cache|architectures|auto_map|model_type|.*_config"
    r"|tie_word_embeddings|pretraining_tp|problem_type|chunk_size_feed_forward|.*_implementation|model_name"
    r"|(max|min)_length|do_sample|temperature|top_[kp]|num_beams|.*_penalty|use_(mamba_)?kernels"
)
_ROPE_NAMES = (ROPE, "rope_scaling", "rope_theta")


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the language model, in the same form for transformers 4 and 5."""
    text = config
    if isinstance(config.get("text_config"), dict):
        text = config["text_config"]

    relevant = {}
    for name, value in text.items():
        if _IRRELEVANT.fullmatch(name[:200]) or name in _ROPE_NAMES or isinstance(value, dict):
            continue
        relevant[name] = value

    if any(name in text for name in _ROPE_NAMES):
        relevant[ROPE] = _rope_settings(text)
    return relevant


def has_only_rope_parameters(config: Mapping[str, Any]) -> bool:
    """Whether the RoPE settings are only in the form that transformers 5 writes."""
    text = config
    if isinstance(config.get("text_config"), dict):
        text = config["text_config"]
    return bool(text.get(ROPE)) and "rope_theta" not in text


def _rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("rope_scaling") or config.get(ROPE)
    rope = {}
    if isinstance(given, dict):
        rope = {name: value for name, value in given.items() if value is not None}

    is_by_kind_of_layer = any(isinstance(value, dict) for value in rope.values())
    if is_by_kind_of_layer:
        return rope

    defaults = {"rope_type": rope.pop("type", "default")}
    if "rope_theta" in config:
        defaults["rope_theta"] = config["rope_theta"]
    return defaults | rope


def unread(overrides: Mapping[str, Any]) -> list[str]:
    """Return the names in `overrides` that `settings` leaves out, and that can still change what a server runs."""
    if "text_config" in overrides:
        names = set(overrides)
    else:
        names = {name for name, value in overrides.items() if isinstance(value, dict)}
    names |= overrides.keys() & {"architectures", "model_type", "tie_word_embeddings", "vocab_size", "eos_token_id"}
    return sorted(names - {"text_config", *_ROPE_NAMES})


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `after` that differ from `before`.

    A setting that one of the two lacks may be at its default, and is left out.
    """
    changed = {name: after[name] for name in after if name in before and not _agree(before[name], after[name])}
    if ROPE not in changed:
        changed.pop(LENGTH, None)
    if before.get("use_sliding_window") is after.get("use_sliding_window") is False:
        changed.pop("sliding_window", None)  # transformers saves null for a window that is not used
    return changed


def set_in_only_one(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings that `changes` leaves out, because only one of the two has them.

    The settings that transformers works out and adds as it saves do not count.
    """
    flat_first = _with_flat_rope(first)
    flat_second = _with_flat_rope(second)
    names = (flat_first.keys() ^ flat_second.keys()) - {"head_dim", "layer_types", ROPE}
    values = flat_first | flat_second
    return sorted(name for name in names if values[name])


def _with_flat_rope(values: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(values)
    rope = values.get(ROPE)
    if isinstance(rope, dict):
        flat.update(rope)
    return flat


def _agree(before: object, after: object) -> bool:
    if isinstance(before, dict) and isinstance(after, dict):
        return all(_agree(before[name], after[name]) for name in before.keys() & after.keys())
    return bool(before == after)
