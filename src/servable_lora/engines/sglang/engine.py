"""SGLang as an `Engine`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from servable_lora.engines.diagnosis import KnownError
from servable_lora.engines.protocol import Check
from servable_lora.engines.sglang import command, smoke_setup
from servable_lora.engines.sglang.behaviour import SglangTarget
from servable_lora.engines.sglang.flags import COMMAND_LINE
from servable_lora.engines.sglang.known_errors import KNOWN_ERRORS
from servable_lora.engines.sglang.records import KNOWN_VERSIONS
from servable_lora.engines.sglang.rules import adapter_rules, flag_rules, general_rules, model_rules
from servable_lora.errors import NotRunError
from servable_lora.rules import RuleGroup

if TYPE_CHECKING:
    from servable_lora.engines.sglang.client import SglangServer

_RULE_GROUPS = (*general_rules.FIRST, adapter_rules.rules, model_rules.rules, flag_rules.rules, *general_rules.LAST)


@dataclasses.dataclass(frozen=True)
class Sglang(SglangTarget):
    rule_groups: tuple[RuleGroup, ...] = dataclasses.field(default=_RULE_GROUPS, repr=False)
    distributions: ClassVar[Sequence[str]] = ("sglang", "sglang-cpu")
    known_errors: ClassVar[Sequence[KnownError]] = KNOWN_ERRORS
    accepts_both_expert_layouts = False
    switches_at_full_speed = keeps_base_requests_apart = True

    required_flags = command.required_flags
    serve_command = command.serve_command
    container = command.container
    launch = smoke_setup.launch
    lora_bytes = smoke_setup.lora_bytes
    command_in = staticmethod(command.command_in)
    secret_flags = COMMAND_LINE.secrets_in

    @property
    def args(self) -> tuple[str, ...] | None:
        return self.flags.argv if self.flags else None

    @property
    def has_only_irrelevant_flags(self) -> bool:
        return not (self.flags and self.flags.relevant)

    @property
    def served_names(self) -> dict[str, str]:
        return dict(self.flags.adapters) if self.flags else {}

    @property
    def gpu_count(self) -> int:
        return self.flags.tensor_parallel * self.flags.pipeline_parallel if self.flags else 1

    def hidden_replicas(self, urls: int) -> str | None:
        if self.flags and self.flags.http_workers > 1:
            return "with --tokenizer-worker-num above 1, each worker has its own list of adapters"
        return None

    def why_no_switch(self, *, prefix_cache: bool, is_loaded: bool) -> None:
        """Its prefix cache goes by an id that each load makes anew."""

    def with_args(self, args: Sequence[str]) -> "Sglang":
        engine = dataclasses.replace(self, options=COMMAND_LINE.public_options(args))
        _ = engine.flags  # so that a malformed value is refused at once
        return engine

    def as_cpu_build(self) -> "Sglang":
        return dataclasses.replace(self, is_cpu_build=True)

    def recorded_versions(self) -> list["Sglang"]:
        return [dataclasses.replace(self, version=version) for version in KNOWN_VERSIONS]

    def for_smoke_test(self, checks: Sequence[Check], *, trust_remote_code: bool) -> "Sglang":
        return self.with_args([*smoke_setup.flags_for(self, checks), *["--trust-remote-code"] * trust_remote_code])

    def loader_job(self, checks: Sequence[Check]) -> tuple[Path, object]:
        raise NotRunError(
            "SGLang's loader alone shows little, since it uses the tensors only at the first request.",
            "Run `servable-lora verify --smoke engine`.",
        )

    def connect(
        self, url: str, key: str | None, seconds_left: Callable[[], float], *, is_shared: bool = True
    ) -> "SglangServer":
        from servable_lora.engines.sglang.client import SglangServer  # a static check should start quickly

        return SglangServer(url, key, seconds_left, is_shared=is_shared)
