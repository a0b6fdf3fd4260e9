"""A LoRA resolver for vLLM. On the first request for a name, it loads that adapter if it is servable on this server.

vLLM calls `register` in each of its processes. Unless `SERVABLE_LORA_ADAPTERS` is set, nothing more is imported.
"""

import os

ADAPTERS_VARIABLE = "SERVABLE_LORA_ADAPTERS"


def register() -> None:
    if not (root := os.environ.get(ADAPTERS_VARIABLE)):
        return
    from servable_lora.engines.choice import register_resolver
    from servable_lora.workflows.admission import Admission

    register_resolver(Admission(root).admit)
