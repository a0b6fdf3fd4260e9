"""The part of the resolver that speaks to vLLM. It runs inside vLLM, and is imported nowhere else."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future

import vllm
from vllm import envs
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.lora.resolver import LoRAResolver, LoRAResolverRegistry

from servable_lora.artifacts.versions import parse_version
from servable_lora.engines.launcher import ServedAdapter
from servable_lora.engines.vllm.engine import VllmWithRules
from servable_lora.engines.vllm.flags import COMMAND_LINE, server_flags
from servable_lora.errors import RefusalError, UsageError
from servable_lora.rules import EngineModel
from servable_lora.text import printable

FLAGS_VARIABLE = "SERVABLE_LORA_VLLM_ARGS"

Admit = Callable[[str, str, EngineModel], "Future[ServedAdapter | None]"]
"""A function that decides on an adapter. It takes the requested name, the base model and the engine."""

logger = init_logger("vllm.servable_lora")


class Resolver(LoRAResolver):  # type: ignore[misc]
    def __init__(self, admit: Admit) -> None:
        self._admit = admit

    async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
        """Return the request that loads the adapter, or None, for which vLLM answers the client with a 404.

        The reason for a refusal goes only to the log, because it can contain paths.
        """
        try:
            adapter = await asyncio.wrap_future(self._admit(lora_name, base_model_name, _this_engine()))
        except Exception as error:
            reason = f"{error}"
            if isinstance(error, RefusalError):
                reason += f" {error.remedy}"
            logger.warning("servable-lora refuses %s", printable(f"{lora_name[:200]}: {reason}"))
            return None
        if adapter is None:
            return None

        options = {}
        if adapter.check.engine.accepts_both_expert_layouts and adapter.check.layers.has_fused_experts:
            options["is_3d_lora_weight"] = True
        return LoRARequest(adapter.name, 1, adapter.path, **options)  # vLLM replaces the 1 by a number of its own


def _this_engine() -> EngineModel:
    from vllm.platforms import current_platform

    flags = _flags_of_this_server()
    engine = VllmWithRules(parse_version(vllm.__version__), "installed", is_cpu_build=current_platform.is_cpu())
    return engine.with_args(flags)


def _flags_of_this_server() -> list[str]:
    if FLAGS_VARIABLE in os.environ:
        return COMMAND_LINE.split(os.environ[FLAGS_VARIABLE])

    flags = server_flags(sys.argv)
    if flags is None:
        raise UsageError(f"This server was not started by vLLM's own command. Put its flags in {FLAGS_VARIABLE}.")
    return flags


def register(admit: Admit) -> None:
    if not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        logger.warning("vLLM asks servable-lora's resolver only if VLLM_ALLOW_RUNTIME_LORA_UPDATING is 1.")
    LoRAResolverRegistry.register_resolver("servable-lora", Resolver(admit))
