"""The rules that hold for any engine, with what SGLang does about each fault."""

from servable_lora.rules import (
    base_rules,
    file_rules,
    live_rules,
    module_rules,
    prompt_rules,
    smoke_rules,
    tensor_rules,
    variant_rules,
)

_ENDS = "SGLang loads the adapter without an error, and the server ends at the first request for it."
_MAY_END = "SGLang loads the adapter without an error. It then ignores them, or ends at the first request for it."
_EFFECTS = {
    **dict.fromkeys(["empty-tensor", "flat-tensor", "extra-dimension", "rank-mismatch", "shape-mismatch"], _ENDS),
    **dict.fromkeys(["unpaired-tensor", "extra-tensor"], _MAY_END),
    "no-tensors": "SGLang loads the adapter, and answers as the base model does.",
    "unmatched-module": "SGLang rejects a layer past the model's last, and ignores the others or misplaces them.",
    "rejected-module": "It fails as it starts, or at the first request for the adapter.",
}

FIRST = tuple(
    module.rules.adapted(_EFFECTS, without=[file_rules.misnamed_weights])
    for module in (file_rules, variant_rules, tensor_rules, base_rules, module_rules)
)
LAST = (prompt_rules.rules, smoke_rules.rules, live_rules.rules)
