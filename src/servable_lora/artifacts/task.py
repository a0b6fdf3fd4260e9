"""What an adapter is for: generating text, classifying or scoring it, or embedding it."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from servable_lora.artifacts.adapter import WEIGHTS_FILES, Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import Output
from servable_lora.artifacts.pooling import Pooling
from servable_lora.artifacts.prompt_record import PromptFlag
from servable_lora.errors import ReadError
from servable_lora.formats.small_files import read_small

VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
TRAINING_LOGS = ("trainer_state.json", "trainer_log.jsonl")

ValueHead = Literal["reward", "unknown"]
"""What LLaMA-Factory's value head is for. After PPO it is only the critic, which counts as no head at all."""

_ONE_SAVE_SECONDS = 120
_CLASSIFIES = re.compile(r"(ForCausalLM|ForSequenceClassification)$")
_EMBEDS = re.compile(r"(ForCausalLM|ForMaskedLM|(?<!Reward)(?<!Embedding)Model)$")  # the others have further layers


class Task(NamedTuple):
    kind: Output | Literal["other"]
    reason: str = ""
    """For `other`, why what a server does with it is not known."""
    labels: int = 0
    """The rows of the adapter's own classification head."""
    pooling: Pooling | None = None
    raw_scores: bool = False
    """Whether a softmax over its scores would be wrong: they are rewards, quantities or independent labels."""

    def depends_on(self, flag: PromptFlag) -> bool:
        """Only a model that generates has to stop, and most embedding models are given plain text."""
        if flag == "--chat-template":
            return self.kind != "embed" or (self.pooling is not None and self.pooling.as_chat)
        return flag == "--tokenizer" or self.kind == "generate"


def find_value_head(folder: Path) -> ValueHead | None:
    """`stage: rm` and `stage: ppo` save the same files, and an earlier run may have left them.

    A reward model's run logs no rewards, as PPO, DPO and KTO do.
    """
    if (head := _written(folder, VALUE_HEAD_FILES)) is None:
        return None
    run = folder.absolute().parent if folder.name.startswith("checkpoint-") else folder
    for path in (place / name for place in (folder, run) for name in TRAINING_LOGS):
        with contextlib.suppress(ReadError):
            if b'loss":' in (log := read_small(path)):
                is_older = head < (_written(folder, WEIGHTS_FILES) or 0) - _ONE_SAVE_SECONDS
                return None if b'"reward' in log else "unknown" if is_older else "reward"
    return "unknown"


def _written(folder: Path, names: Iterable[str]) -> float | None:
    for name in names:
        with contextlib.suppress(OSError):
            return (folder / name).stat().st_mtime
    return None


def task_of(adapter: Adapter, base: BaseModel | None, pooling: Pooling | None, value_head: ValueHead | None) -> Task:
    if adapter.config is None:
        return Task("generate")
    declared = adapter.config.task_type
    if declared in ("TOKEN_CLS", "QUESTION_ANS"):
        return Task("other", f"its task_type is {declared}")
    if adapter.heads or declared == "SEQ_CLS" or value_head == "reward":
        weights = (tensor for key, tensor in adapter.heads.items() if key.endswith(".weight") and tensor.shape)
        return _classification(next((each.shape[0] for each in weights), int(value_head is not None)), base)
    if value_head:
        return Task("other", "it has a value head, and nothing shows that this run trained it to give rewards")
    if declared == "CAUSAL_LM" and _has_generating_names(adapter):
        return Task("generate")
    if pooling or declared == "FEATURE_EXTRACTION" or (declared is None and base and base.pooling):
        return _embedding(adapter, base, pooling)
    return Task("generate")


def _classification(labels: int, base: BaseModel | None) -> Task:
    name = (base and base.architecture) or ""
    if base and (base.pooling or not _CLASSIFIES.search(name)):
        return Task("other", f"it classifies with {'an embedding model' if base.pooling else name}")
    if not (labels or name.endswith("ForSequenceClassification")):
        return Task("other", "its task_type is SEQ_CLS, and it has no classification head")
    return Task("classify", labels=labels, raw_scores=(labels or (base and base.labels)) == 1)


def _has_generating_names(adapter: Adapter) -> bool:
    return any(pair.module.startswith("model.") for pair in adapter.pairs)


def _embedding(adapter: Adapter, base: BaseModel | None, pooling: Pooling | None) -> Task:
    found = [each for each in (pooling, base and base.pooling) if each]
    if unknown := [name for each in found for name in each.unknown]:
        return Task("other", f"the embedding model has {unknown[0]}")
    if base and not _EMBEDS.search(base.architecture or ""):
        return Task("other", f"it embeds with {base.architecture}")
    if base and base.settings.get("use_bidirectional_attention") and (base.architecture or "").endswith("ForCausalLM"):
        return Task("other", f"it embeds with {base.architecture} and use_bidirectional_attention")
    if not found and _has_generating_names(adapter):
        return Task("other", "its task_type is FEATURE_EXTRACTION, and its modules are named as for generating text")
    return Task("embed", pooling=found[0] if found else None)
