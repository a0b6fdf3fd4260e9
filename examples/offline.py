"""An adapter in vLLM's Python interfaces: python offline.py llm|async BASE ADAPTER

`servable-lora serve ADAPTER --print` shows the flags that it needs. Each has an argument of the same name here.
"""

import asyncio
import json
import sys
from typing import Any

from vllm import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.lora.request import LoRARequest

PROMPT = "What is the capital of France?"
GREEDY = SamplingParams(temperature=0, max_tokens=12)


def with_llm(base: str, adapter: str, **options: Any) -> list[int]:
    llm = LLM(base, enable_lora=True, max_lora_rank=64, **options)
    (reply,) = llm.generate(PROMPT, GREEDY, lora_request=LoRARequest("mine", 1, adapter))
    return list(reply.outputs[0].token_ids)


async def with_async_engine(base: str, adapter: str, **options: Any) -> list[int]:
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(base, enable_lora=True, max_lora_rank=64, **options))
    try:
        replies = engine.generate(PROMPT, GREEDY, "request-1", lora_request=LoRARequest("mine", 1, adapter))
        return list([reply async for reply in replies][-1].outputs[0].token_ids)
    finally:
        engine.shutdown()


if __name__ == "__main__":
    interface, base, adapter, *more = sys.argv[1:]
    options = json.loads(more[0]) if more else {}
    if interface == "llm":
        print("tokens:", with_llm(base, adapter, **options))
    else:
        print("tokens:", asyncio.run(with_async_engine(base, adapter, **options)))
