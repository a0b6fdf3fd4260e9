"""What an adapter's files, its base model and the record of its training say. None of it depends on an engine."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import Probe, Repair, RepairKind, Training, find_repair
from servable_lora.artifacts.fingerprint import Fingerprint, WeightComparison
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.manifest import EngineRecord
from servable_lora.artifacts.pooling import Pooling
from servable_lora.artifacts.prompt_record import Prompt
from servable_lora.artifacts.task import ValueHead
from servable_lora.errors import ReadError
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.scanning import Digest


@dataclasses.dataclass(frozen=True, eq=False)
class AdapterFacts:
    """One adapter, read once. Nothing here reads a file."""

    # The adapter's folder
    folder: Path
    adapter: Adapter
    step: int | None = None
    pooling: Pooling | None = None
    """From sentence-transformers' files beside the adapter, or from training."""
    value_head: ValueHead | None = None
    is_export: bool = False
    """Whether the folder holds the whole model that `llamafactory-cli export` wrote, which is then `base`."""
    inside_model: bool = False
    """Whether it is verl's `lora_adapter`, in the folder of a whole model."""

    # The base model
    base: BaseModel | None = None
    base_error: ReadError | None = None
    base_weights: WeightComparison | None = None
    """None if there is no fingerprint, or the base model's weights are out of reach."""

    # The training run, or its manifest
    training: Training | None = None
    prompt: Prompt | None = None
    chats: Sequence[Chat] = ()
    """The user's own conversations, of which `prompt` has only hashes."""
    fingerprint: Fingerprint = dataclasses.field(default_factory=dict)
    probe: Probe | None = None
    repairs: tuple[Repair, ...] = ()
    recorded_base: BaseModel | None = None
    recorded_files: Mapping[str, Digest] | None = None
    recorded_engines: Mapping[str, EngineRecord] = dataclasses.field(default_factory=dict)
    """The servers that the manifest was written for, by the engine's key."""
    manifest_error: str | None = None

    @property
    def is_merged(self) -> bool:
        """Whether this is a full model, which `fix --merge` or a trainer's export wrote."""
        return self.is_export or find_repair(self.repairs, RepairKind.MERGE) is not None

    @property
    def kept_by_dtype(self) -> dict[str, float]:
        """For a merged model, the share of the update that survives rounding to each type."""
        merge = find_repair(self.repairs, RepairKind.MERGE)
        return merge.kept if merge else {}

    @property
    def init(self) -> str | None:
        """How the adapter was initialized. Training's record wins: editing the config does not restore the base."""
        init = self.adapter.lora.init_lora_weights
        if self.adapter.is_pissa_helper and init is True:
            return "pissa or pissa_niter"
        if self.training:
            trained = self.training.init_lora_weights
            if changes_base(trained) or trained == "loftq":
                init = trained
        return init.lower() if isinstance(init, str) else None

    @property
    def scores_before_eos(self) -> bool:
        """transformers scores the last token that is no padding, so it passes over a final EOS that is the padding."""
        head_names = [key.split(".")[-2:] for key in self.adapter.heads]
        if head_names != [["score", "weight"]]:  # a value head has a bias
            return False
        if self.training:
            return self.training.pads_with_eos
        if self.adapter.tokenizer is None:
            return False
        tokens = self.adapter.tokenizer.special_tokens
        return "pad_token" in tokens and tokens["pad_token"] == tokens.get("eos_token")

    @property
    def is_plain_text(self) -> bool:
        """Whether training is known to have had no prompts. The rows show that better than the data set does."""
        rows = self.training.rows if self.training else None
        if rows and rows.result == "same":
            return rows.is_plain_text
        return self.prompt is not None and self.prompt.is_plain_text

    @property
    def has_whole_prompts(self) -> bool:
        """Whether training's prompts were plain texts, which need no chat template on the completions route."""
        return self.training is not None and self.training.rows is not None and self.training.rows.has_whole_prompts

    @property
    def image_arguments(self) -> dict[str, Any]:
        """What a server's processor needs in order to make as many tokens of an image as training did."""
        if self.training is None or self.training.images is None:
            return {}
        return self.training.images.processor_arguments

    @property
    def config_overrides(self) -> dict[str, Any]:
        """What a server must change in the base model's config. A merged model has it in its own."""
        if self.training is None or self.is_merged:
            return {}
        return self.training.config_overrides
