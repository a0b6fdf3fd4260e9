"""The `vllm serve` command for an adapter."""

import json
import re
from dataclasses import dataclass

from servable_lora.model.base import BaseModel
from servable_lora.model.prompt import FLAG_PATHS, PromptFlag
from servable_lora.target.flags import DEFAULT_RANK_LIMIT, RANK_LIMITS
from servable_lora.target.server import Target


@dataclass(frozen=True)
class Needs:
    """What an adapter asks of a server, beyond `--enable-lora`."""

    rank: int
    embedding_flag: bool
    bfloat16: bool
    prompt_flags: tuple[PromptFlag, ...] = ()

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
        if self.bfloat16:
            flags += ["--dtype", "bfloat16"]
        for flag in self.prompt_flags:
            flags += [flag, f"{adapter_path}/{FLAG_PATHS[flag]}"]
        return flags


def serve_command(base: BaseModel, target: Target, needs: Needs, name: str, path: str) -> list[str]:
    """`name` is what requests call the adapter. Characters that would need quoting are replaced."""
    flags = list(target.flags.argv) if target.flags else needs.flags(path)
    if base.revision and "--revision" not in flags:
        flags = ["--revision", base.revision, *flags]
    name = re.sub(r"[^\w.-]+", "-", name).strip("-.") or "adapter"
    if name == base.id:
        name += "-lora"
    # vLLM takes a value with a comma for JSON (`LoRAParserAction`), and keeps only the last `--lora-modules`.
    module = json.dumps({"name": name, "path": path}) if "," in path else f"{name}={path}"
    if "--lora-modules" in flags:
        flags.insert(len(flags) - flags[::-1].index("--lora-modules"), module)
    else:
        flags += ["--lora-modules", module]
    return ["vllm", "serve", base.id, *flags]
