"""What is known about an adapter apart from its files: its training, its smoke test and its repairs."""

import enum
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from servable_lora.artifacts.run_comparisons import ForwardComparison, ImageComparison, RowComparison
from servable_lora.artifacts.stages import Agreement, Answers, Kept, Stage
from servable_lora.formats.chat_files import OwnChat

SmokeLevel = Literal["loader", "engine", "server", "compare"]
EvidenceLevel = Literal["static", "loader", "effect", "parity", "weights"]
Outcome = Literal[
    "passed",
    "rejected",
    "unused",
    "no-effect",
    "differs",
    "other-base",
    "other-prompt",
    "other-sampling",
    "other-stop",
    "not-run",
]
Output = Literal["generate", "classify", "embed"]
MOSTLY_KEPT = 0.9
"""The share of an update that must survive rounding for a merged or served model to be servable."""


class Likeliest(msgspec.Struct, frozen=True):
    """The few tokens that the trained model or its base finds likeliest at each position, and their log-probabilities.

    Each list has the same number of items for each position, one position after the other.
    """

    ids: tuple[int, ...]
    base: tuple[float, ...]
    trained: tuple[float, ...]
    rounded: tuple[float, ...] | None = None
    """The base model's in bfloat16, if the others are in float32."""

    def fits(self, positions: int) -> bool:
        lengths = {len(values) for values in (self.ids, self.base, self.trained, self.rounded) if values is not None}
        return len(lengths) == 1 and len(self.ids) >= positions > 0 and len(self.ids) % positions == 0


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """The trained model's log-probability of each token of a fixed neutral text, after the first.

    For a model that classifies or embeds, its scores or vectors for several beginnings of that text.
    """

    token_ids: tuple[int, ...]
    dtype: str
    base: tuple[float, ...]
    trained: tuple[float, ...]
    gain: float = 1.0
    amplified: tuple[float, ...] | None = None
    """With the update multiplied by `gain`, so that it stands out from 16-bit rounding."""
    task: Output = "generate"
    likeliest: Likeliest | None = None
    """Null for other tasks, after an initialization that changed the base weights, and in a manifest of 0.1.0."""

    def __post_init__(self) -> None:
        lengths = {len(values) for values in (self.base, self.trained, self.amplified) if values is not None}
        wanted = len(self.token_ids) - 1 if self.task == "generate" else len(self.base)
        if lengths != {wanted} or not self.base or not self.gain > 0:
            raise ValueError("the probe's values do not match its tokens")
        if self.likeliest and not self.likeliest.fits(wanted):
            raise ValueError("the probe's likeliest tokens do not match its tokens")

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, [*self.base, *self.trained, *(self.amplified or ())]))


class ScoredChat(msgspec.Struct, frozen=True):
    """What PEFT computes for the answer in one of the user's chats. It is never written to a manifest."""

    token_ids: tuple[int, ...]
    prompt_length: int
    likeliest: Likeliest
    """For each token of the answer. That token itself is among them."""
    base_answer: tuple[int, ...] | None = None
    trained_answer: tuple[int, ...] | None = None


class Reference(NamedTuple):
    """The trained model's output, with which a server's is compared."""

    probe: Probe | None = None
    why_missing: str = ""
    chats: tuple[OwnChat, ...] = ()
    scored_chats: tuple[ScoredChat, ...] = ()
    """One for each of `chats`, or none if PEFT could not be run."""
    why_unscored: str = ""
    is_thorough: bool = False
    """Whether to compare all that can be compared, which takes more requests than a verdict on an adapter needs."""


class Parity(msgspec.Struct, frozen=True):
    """With `want` the adapter's effect on the trained model's log-probabilities, and `got` its effect in vLLM."""

    slope: float
    """`got·want / want·want`"""
    residual: float
    """The root mean square of `got - want`."""
    floor: float
    """That of the difference between the two sides' base models."""
    signal: float
    """That of `want`."""
    gain: float
    kept: Kept | None = None

    def in_words(self) -> str:
        amplified = f", amplified {self.gain:.3g} times" if self.gain != 1 else ""
        return f"slope {self.slope:.3f}, residual {self.residual:.2g}, noise floor {self.floor:.2g}{amplified}"


class SmokeResult(msgspec.Struct, frozen=True):
    outcome: Outcome
    detail: str = ""
    remedy: str = ""
    evidence: EvidenceLevel = "static"
    parity: Parity | None = None
    tensors: tuple[str, ...] = ()
    level: SmokeLevel = "loader"
    vllm: str | None = None
    """The version that ran."""
    same_prompts: bool = False
    """Whether the server turned the recorded conversations into the token ids of training."""
    sglang: str | None = None
    """In place of `vllm`, if it ran on SGLang."""
    stages: tuple[Stage, ...] = ()
    kept: Kept | None = None
    agreement: Agreement | None = None
    """Between the trained model and the served one."""
    rounding: Agreement | None = None
    """The same for two runs of the base model, which differ only by rounding."""
    answers: tuple[Answers, ...] = ()

    def version_of(self, engine_key: str) -> str | None:
        """Return the version that ran, if it was that engine's."""
        version: str | None = getattr(self, engine_key, None)
        return version

    def ran_on(self, engine_key: str, version: str | None, level: SmokeLevel) -> "SmokeResult":
        result = msgspec.structs.replace(self, level=level)
        if engine_key not in self.__struct_fields__:  # the result then counts for no version
            return result
        return msgspec.structs.replace(result, **{engine_key: version})


class RepairKind(enum.Enum):
    """Each value is the repair's name in reports and manifests."""

    ADD_VALUE_HEAD = "add-value-head"
    BASE_NAME = "base-name"
    BYTE_ORDER_MARK = "byte-order-mark"
    CLEAN_NAMES = "clean-names"
    DROP_COPIES = "drop-copies"
    DROP_SETTINGS = "drop-settings"
    DROP_UNUSED = "drop-unused"
    DROP_ZERO = "drop-zero"
    EXPERT_LAYOUT = "expert-layout"
    FILL_PROJECTIONS = "fill-projections"
    FOLD_SCALES = "fold-scales"
    FROM_MLX = "from-mlx"
    GIVEN_CONFIG = "given-config"
    LEAVE_OUT_FILES = "leave-out-files"
    LIST_TARGETS = "list-targets"
    MERGE = "merge"
    MOVE_MODULES = "move-modules"
    PLAIN_INIT = "plain-init"
    PORTABLE_TOKENIZER = "portable-tokenizer"
    REBALANCE = "rebalance"
    REBUILD = "rebuild"
    SPLIT_EXPERTS = "split-experts"
    STACK = "stack"
    STANDARD_CONFIG = "standard-config"
    TOKEN_LORA = "token-lora"
    WEIGHTS_FILE = "weights-file"


class Repair(msgspec.Struct, frozen=True):
    """One change that `fix` or the callback made."""

    name: str
    detail: str
    kept: dict[str, float] = {}
    """For a merge, the share of the update that survives rounding to each type."""


def find_repair(repairs: Iterable[Repair], kind: RepairKind) -> Repair | None:
    """A manifest from a later release may have other kinds too, which is why a repair's name is plain text."""
    for repair in repairs:
        if repair.name == kind.value:
            return repair
    return None


class Training(msgspec.Struct, frozen=True, kw_only=True):
    """The state of training when the adapter was saved."""

    step: int
    sharding: str
    """`none`, `ddp`, `zero0` to `zero3`, `fsdp1` or `fsdp2`."""
    world_size: int
    quantization: str | None = None
    """How the base model was quantized for training."""
    init_lora_weights: str | None = None
    """The named method, such as PiSSA, that initialized the adapter, unless the save converted it to plain LoRA."""
    vocab_size: int | None = None
    """The rows of the trained model's input embedding."""
    token_count: int | None = None
    """The size of the tokenizer that training used."""
    task: Output | None = None
    """Whether the live model was a decoder that generates, or one that classifies."""
    problem_type: str | None = None
    """A classifier's, as transformers chose its loss."""
    pads_with_eos: bool = False
    """Whether the model's config took that tokenizer's EOS token for padding."""
    unsaved_parameters: tuple[str, ...] = ()
    """Parameters that were trained but are not part of the adapter."""
    frozen_adapters: tuple[str, ...] = ()
    """Adapters that were saved with this one but not trained, such as DPO's reference. They are not checked."""
    base_drift: float | None = None
    """How much a sample of the frozen base weights has changed since training began, relative to their size."""
    base_in_16_bits: bool = False
    """Whether training held the base weights in a type that merging rounds noticeably."""
    merges_for_generation: bool = False
    """Whether the trainer generates with vLLM, for which it may merge and unmerge the adapter."""
    lora_modules: int | None = None
    """How many modules of the live model had this adapter's LoRA weights."""
    config_overrides: dict[str, Any] = {}
    """Where the live model's config differed from the base model's config.json."""
    merged_adapters: tuple[str, ...] = ()
    """The SHA-256 of the weights of each adapter that was merged before training, and that this one now includes."""
    other_active_adapters: tuple[str, ...] = ()
    """Adapters that the model applied together with this one."""
    has_reordered_alphas: bool = False
    """Only 0.1.0 wrote this. Where it is true, `other_scales` has the result."""
    other_scales: dict[str, float] = {}
    """The first few modules that the live model scaled otherwise than the saved config does, with the live scale."""
    keeps_all_checkpoints: bool = False
    """Whether the trainer is known to delete none, because it has no `save_total_limit`."""
    rows: RowComparison | None = None
    """Null, like the next two, where it was not tried: in an earlier release, or in `save` without a batch."""
    images: ImageComparison | None = None
    forward_pass: ForwardComparison | None = None
