"""The `vllm serve` command for an adapter."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

from servable_lora.model.base import BaseModel
from servable_lora.model.prompt import PromptNeed
from servable_lora.target.flags import DEFAULT_RANK_LIMIT, RANK_LIMITS


@dataclass(frozen=True)
class Needs:
    """What an adapter asks of a server, beyond `--enable-lora`."""

    rank: int
    embedding_flag: bool = False
    tower_flag: bool = False
    mixed_experts: bool = False
    """Whether its experts have the other layout than the one that vLLM takes by default."""
    fused_experts: bool = False
    bfloat16: bool = False
    prompt: tuple[PromptNeed, ...] = ()

    @property
    def rank_limit(self) -> int | None:
        """The lowest value of `--max-lora-rank` that will do, if any does."""
        return next((limit for limit in RANK_LIMITS if limit >= self.rank), None)

    def flags(self, adapter_path: str) -> list[str]:
        flags = ["--enable-lora"]
        if self.rank > DEFAULT_RANK_LIMIT:
            flags += ["--max-lora-rank", str(self.rank_limit or RANK_LIMITS[-1])]
        if self.embedding_flag:
            flags += ["--enable-lora-embedding-modules"]
        if self.tower_flag:
            flags += ["--enable-tower-connector-lora"]
        if self.mixed_experts:
            flags += ["--enable-mixed-moe-lora-format"]
        if self.bfloat16:
            flags += ["--dtype", "bfloat16"]
        for flag, path in {need.flag: need.path for need in self.prompt if need.path}.items():
            flags += [flag, adapter_path if path == "." else f"{adapter_path}/{path}"]
        return flags


def combined(needs: Sequence[Needs]) -> Needs:
    """What one server for all of these adapters needs. Their prompts are left to the caller: those cannot be mixed."""
    names = [field.name for field in fields(Needs) if field.name != "prompt"]
    return Needs(**{name: max(getattr(each, name) for each in needs) for name in names})


class Module(NamedTuple):
    """One entry of `--lora-modules`."""

    name: str
    path: str
    fused_experts: bool = False


def module_name(name: str, base: BaseModel) -> str:
    """What requests will call the adapter. Characters that would need quoting are replaced."""
    name = re.sub(r"[^\w.-]+", "-", name).strip("-.") or "adapter"
    return f"{name}-lora" if name == base.id else name


def serve_command(base: BaseModel, flags: Sequence[str], modules: Sequence[Module]) -> list[str]:
    argv = [*(["--revision", base.revision] if base.revision and "--revision" not in flags else []), *flags]
    entries = [_entry(module, "--enable-mixed-moe-lora-format" in flags) for module in modules]
    if "--lora-modules" in argv:  # vLLM keeps only the last such flag
        after = len(argv) - argv[::-1].index("--lora-modules")
        argv[after:after] = entries
    else:
        argv += ["--lora-modules", *entries]
    return ["vllm", "serve", base.id, *argv]


def _entry(module: Module, mixed: bool) -> str:
    """vLLM takes a value with a comma for JSON, and splits any other at each `=` (`LoRAParserAction`)."""
    layout = {"is_3d_lora_weight": True} if mixed and module.fused_experts else {}
    if layout or {",", "="} & set(module.name + module.path):
        return json.dumps({"name": module.name, "path": module.path, **layout})
    return f"{module.name}={module.path}"
