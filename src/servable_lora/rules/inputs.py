"""Everything that the rules look at."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from packaging.version import Version

from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import Probe, Repair, SmokeResult, Training
from servable_lora.artifacts.fingerprint import Fingerprint, WeightComparison
from servable_lora.artifacts.layout import Layout
from servable_lora.artifacts.lora_config import LoraConfig, changes_base
from servable_lora.artifacts.pooling import Pooling
from servable_lora.artifacts.prompt_record import Prompt, PromptComparison, PromptNeed, PromptOptions, prompt_needs
from servable_lora.artifacts.task import Task, ValueHead, task_of
from servable_lora.errors import ReadError, RefusalError
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.scanning import Digest, Tensor
from servable_lora.rules.conventions import conventions
from servable_lora.rules.placement import LayerMap
from servable_lora.rules.rule import Observation, RuleGroup


class Target(Protocol):
    """What the rules in this package know of the server. `engines.protocol.Engine` extends it."""

    @property
    def name(self) -> str: ...
    @property
    def version(self) -> Version: ...
    @property
    def rule_groups(self) -> Sequence[RuleGroup]: ...

    @property
    def quantization(self) -> str | None:
        """The method by which a flag makes it quantize the base model."""

    @property
    def prompt_options(self) -> PromptOptions | None:
        """None if it will be started with whatever the adapter needs."""

    def layout(self, base: BaseModel, *, pooling: bool = False) -> Layout | None:
        """None if its handling of this architecture is not known. With `pooling`, it is to classify or embed."""


class Second(NamedTuple):
    """A further engine that is to serve the same files, with what is known for it alone."""

    target: Any
    smoke: SmokeResult | None = None
    prompts: PromptComparison = PromptComparison()


TargetT = TypeVar("TargetT", bound=Target, covariant=True)


@dataclasses.dataclass(frozen=True, eq=False)
class CheckInput(Generic[TargetT]):
    """One adapter, the server that it is checked for, and what else is known. It does no I/O."""

    folder: Path
    adapter: Adapter
    target: TargetT
    step: int | None = None
    pooling: Pooling | None = None
    """From sentence-transformers' files beside the adapter, or from training."""
    value_head: ValueHead | None = None
    is_export: bool = False
    """Whether the folder holds the whole model that `llamafactory-cli export` wrote, which is then `base`."""
    inside_model: bool = False
    """Whether it is verl's `lora_adapter`, in the folder of a whole model."""

    base: BaseModel | None = None
    base_error: ReadError | None = None
    equals_base: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    """Whether each whole weight in the file equals the base model's. Empty without the base model's weights."""
    untrained_stop_token: str | None = None
    """The stop token, if the base model has never learned it."""
    base_weights: WeightComparison | None = None
    """None if there is no fingerprint, or the base model's weights are out of reach."""
    prompts: PromptComparison = dataclasses.field(default_factory=PromptComparison)

    # From the training run, or from its manifest
    training: Training | None = None
    prompt: Prompt | None = None
    chats: Sequence[Chat] = ()
    """The user's own conversations, of which `prompt` has only hashes."""
    fingerprint: Fingerprint = dataclasses.field(default_factory=dict)
    recorded_base: BaseModel | None = None
    probe: Probe | None = None
    smoke: SmokeResult | None = None
    repairs: tuple[Repair, ...] = ()
    recorded_files: Mapping[str, Digest] | None = None
    manifest_error: str | None = None
    refusal: RefusalError | None = None
    observations: tuple[Observation, ...] = ()
    second: Second | None = None
    """The rules do not look at it. See `on_each`."""

    def on_each(self) -> "list[CheckInput[TargetT]]":
        """For each engine alone, with the tensors named as it reads them."""
        views = []
        for each in [self, self.swapped()] if self.second else [self]:
            alone = each.updated(second=None) if each.second else each
            read = conventions(alone.target).as_read(alone.adapter)
            views.append(alone if read is alone.adapter else alone.updated(adapter=read))
        return views

    def swapped(self) -> "CheckInput[TargetT]":
        """With the second engine first."""
        assert self.second is not None
        return self.updated(**self.second._asdict(), second=Second(self.target, self.smoke, self.prompts))

    @property
    def smokes(self) -> tuple[SmokeResult | None, ...]:
        return (self.smoke, self.second.smoke) if self.second else (self.smoke,)

    def with_smokes(self, first: SmokeResult | None = None, second: SmokeResult | None = None) -> "CheckInput[TargetT]":
        return self.updated(smoke=first, second=self.second and self.second._replace(smoke=second))

    def noting(self, *observations: Observation) -> "CheckInput[TargetT]":
        return self.updated(observations=self.observations + observations)

    def updated(self, **changes: Any) -> "CheckInput[TargetT]":
        copy = dataclasses.replace(self, **changes)
        if "layers" in vars(self) and changes.keys().isdisjoint({"adapter", "base", "target", "pooling", "value_head"}):
            vars(copy)["layers"] = self.layers
        return copy

    @cached_property
    def layers(self) -> LayerMap:
        pooling = task_of(self.adapter, self.base, self.pooling, self.value_head).kind != "generate"
        return LayerMap(self.adapter, self.base, self.target.layout(self.base, pooling=pooling) if self.base else None)

    @cached_property
    def task(self) -> Task:
        task, layout = task_of(self.adapter, self.base, self.pooling, self.value_head), self.layers.layout
        if task.kind == "generate" and layout and layout.pooling and not self.is_merged:
            return Task("other", "its base model does not generate text, and its task_type names no other task")
        problem = self.training and self.training.problem_type
        is_raw = task.kind == "classify" and problem in ("regression", "multi_label_classification")
        return task._replace(raw_scores=True) if is_raw else task

    @property
    def config(self) -> LoraConfig:
        return self.adapter.lora

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.adapter.tensors or {}

    @property
    def is_merged(self) -> bool:
        """Whether this is a full model, which `fix --merge` or a trainer's export wrote."""
        return self.is_export or any(repair.name == "merge" for repair in self.repairs)

    @property
    def init(self) -> str | None:
        """How the adapter was initialized. Training's record wins: editing the config does not restore the base."""
        if self.adapter.is_pissa_helper and self.config.init_lora_weights is True:
            return "pissa or pissa_niter"
        trained = self.training.init_lora_weights if self.training else None
        init = trained if changes_base(trained) or trained == "loftq" else self.config.init_lora_weights
        return init.lower() if isinstance(init, str) else None

    @property
    def prompt_needs(self) -> tuple[PromptNeed, ...]:
        needs = prompt_needs(self.prompt, self.adapter.tokenizer, self.base, self.prompts.other_vocabulary)
        if self.prompts.scoring_template and self.target.prompt_options is None:  # which the command has instead
            needs = tuple(need for need in needs if need.flag != "--chat-template")
        return tuple(need for need in needs if self.task.depends_on(need.flag))

    @property
    def needs_messages(self) -> bool:
        """Whether an embedding model gives the trained vector only for a text that is sent as a chat."""
        as_chat = self.task.pooling is not None and self.task.pooling.as_chat
        return as_chat and not (self.prompt and self.prompt.text_ids)

    @property
    def scores_before_eos(self) -> bool:
        """transformers scores the last token that is no padding, so it passes over a final EOS that is the padding."""
        if [key.split(".")[-2:] for key in self.adapter.heads] != [["score", "weight"]]:  # a value head has a bias
            return False
        if self.training:
            return self.training.pads_with_eos
        tokens = self.adapter.tokenizer.special_tokens if self.adapter.tokenizer else {}
        return "pad_token" in tokens and tokens["pad_token"] == tokens.get("eos_token")

    @property
    def config_overrides(self) -> dict[str, Any]:
        """What a server must change in the base model's config. A merged model has it in its own."""
        return self.training.config_overrides if self.training and not self.is_merged else {}

    @property
    def kept_by_dtype(self) -> dict[str, float]:
        return next((repair.kept for repair in self.repairs if repair.name == "merge"), {})
