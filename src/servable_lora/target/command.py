"""The `vllm serve` command for an adapter."""

import json
import re
from dataclasses import dataclass

from servable_lora.model.base import BaseModel
from servable_lora.model.prompt import PromptNeed
from servable_lora.target.flags import DEFAULT_RANK_LIMIT, RANK_LIMITS
from servable_lora.target.server import Target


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
            flags += ["--max-lora-rank", str(self.rank_limit)]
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


def serve_command(base: BaseModel, target: Target, needs: Needs, name: str, path: str) -> list[str]:
    """`name` is what requests call the adapter. Characters that would need quoting are replaced."""
    flags = list(target.flags.argv) if target.flags else needs.flags(path)
    if base.revision and "--revision" not in flags:
        flags = ["--revision", base.revision, *flags]
    name = re.sub(r"[^\w.-]+", "-", name).strip("-.") or "adapter"
    if name == base.id:
        name += "-lora"
    # vLLM takes a value with a comma for JSON and splits any other at each `=`. It keeps the last `--lora-modules`.
    mixed = target.flags.mixed_experts if target.flags else needs.mixed_experts
    layout = {"is_3d_lora_weight": True} if mixed and needs.fused_experts else {}
    module = (
        json.dumps({"name": name, "path": path, **layout}) if layout or {",", "="} & set(path) else f"{name}={path}"
    )
    if "--lora-modules" in flags:
        flags.insert(len(flags) - flags[::-1].index("--lora-modules"), module)
    else:
        flags += ["--lora-modules", module]
    return ["vllm", "serve", base.id, *flags]
