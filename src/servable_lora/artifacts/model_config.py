"""The settings of a model's config that decide what it computes."""

import re
from collections.abc import Mapping
from typing import Any

ROPE, LENGTH = "rope_parameters", "max_position_embeddings"

# Trainers change these freely. They are about training, generation or bookkeeping, or another rule compares them.
_IRRELEVANT = re.compile(
    r"_.*|.*(drop|_token_id|_token_index|_version|loss|dtype|jitter|initializer|init_|checkpoint|label).*|.*_noise"
    r"|(output|return|unsloth|use_flash|summary|cache|vocab)_.*|use_cache|architectures|auto_map|model_type|.*_config"
    r"|tie_word_embeddings|pretraining_tp|problem_type|chunk_size_feed_forward|.*_implementation|model_name"
    r"|(max|min)_length|do_sample|temperature|top_[kp]|num_beams|.*_penalty|use_(mamba_)?kernels"
)
_ROPE_NAMES = (ROPE, "rope_scaling", "rope_theta")


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the language model, in one form for transformers 4 and 5."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    found = {
        name: value
        for name, value in text.items()
        if not _IRRELEVANT.fullmatch(name[:200]) and name not in _ROPE_NAMES and not isinstance(value, dict)
    }
    if not text.keys().isdisjoint(_ROPE_NAMES):
        given = text.get("rope_scaling") or text.get(ROPE)
        rope = {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else {}
        if not any(isinstance(value, dict) for value in rope.values()):  # or there is one for each kind of layer
            kind = rope.pop("type", "default")
            rope = {"rope_type": kind, **({"rope_theta": text["rope_theta"]} if "rope_theta" in text else {}), **rope}
        found[ROPE] = rope
    return found


def unread(overrides: Mapping[str, Any]) -> list[str]:
    """The entries of `overrides` that `settings` leaves out, and that can still change what a server runs."""
    names = {name for name, value in overrides.items() if isinstance(value, dict) or "text_config" in overrides}
    names |= overrides.keys() & {"architectures", "model_type", "tie_word_embeddings", "vocab_size", "eos_token_id"}
    return sorted(names - {"text_config", *_ROPE_NAMES})


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """What `after` has differently. A setting that one of the two lacks may be at its default, and is left out."""
    changed = {name: after[name] for name in after if name in before and not _agree(before[name], after[name])}
    return changed if ROPE in changed else {name: value for name, value in changed.items() if name != LENGTH}


def set_in_only_one(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The settings that `changes` leaves out. Those that transformers works out and adds as it saves do not count."""
    flat = [{**each, **(rope if isinstance(rope := each.get(ROPE), dict) else {})} for each in (first, second)]
    names = (flat[0].keys() ^ flat[1].keys()) - {"head_dim", "layer_types", ROPE}
    return sorted(name for name in names if (flat[0] | flat[1])[name])


def _agree(before: Any, after: Any) -> bool:
    if isinstance(before, dict) and isinstance(after, dict):
        return all(_agree(before[name], after[name]) for name in before.keys() & after.keys())
    return bool(before == after)
