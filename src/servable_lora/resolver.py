"""A LoRA resolver for vLLM. On the first request for a name, it loads that adapter if it is servable on this server.

vLLM calls `register` in each of its processes. Unless `SERVABLE_LORA_ADAPTERS` is set, nothing more is imported.
"""

import os

ADAPTERS_VARIABLE = "SERVABLE_LORA_ADAPTERS"


def register() -> None:
    root = os.environ.get(ADAPTERS_VARIABLE)
    if not root:
        return
    from servable_lora.engines.vllm import plugin
    from servable_lora.workflows.admission import Admission

    plugin.register(Admission(root).admit)
