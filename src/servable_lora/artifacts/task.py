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
        """Whether this prompt flag matters for the task.

        Only a model that generates has to stop, and most embedding models are given plain text.
        """
        if flag == "--tokenizer":
            return True
        if flag == "--chat-template":
            embeds_chats = self.pooling is not None and self.pooling.as_chat
            return self.kind != "embed" or embeds_chats
        return self.kind == "generate"


def find_value_head(folder: Path) -> ValueHead | None:
    """Return what the value head in `folder` is for, or None if there is none that counts.

    `stage: rm` and `stage: ppo` save the same files, and an earlier run may have left them. The training log tells
    the stages apart: PPO, DPO and KTO log rewards, and a reward model's run does not.
    """
    head_written = _written(folder, VALUE_HEAD_FILES)
    if head_written is None:
        return None

    log = _training_log(folder)
    if log is None:
        return "unknown"
    if b'"reward' in log:
        return None

    weights_written = _written(folder, WEIGHTS_FILES) or 0
    is_from_earlier_save = head_written < weights_written - _ONE_SAVE_SECONDS
    return "unknown" if is_from_earlier_save else "reward"


def _training_log(folder: Path) -> bytes | None:
    """Return the first log that has a loss in it, from this folder or from the run whose checkpoint it is."""
    run = folder
    if folder.name.startswith("checkpoint-"):
        run = folder.absolute().parent

    for place in (folder, run):
        for name in TRAINING_LOGS:
            with contextlib.suppress(ReadError):
                log = read_small(place / name)
                if b'loss":' in log:
                    return log
    return None


def _written(folder: Path, names: Iterable[str]) -> float | None:
    """Return the modification time of the first of these files that exists."""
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
        return _classification(_head_rows(adapter, value_head), base)
    if value_head:
        return Task("other", "it has a value head, and nothing shows that this run trained it to give rewards")
    if declared == "CAUSAL_LM" and _has_generating_names(adapter):
        return Task("generate")

    base_embeds = base is not None and base.pooling is not None
    if pooling or declared == "FEATURE_EXTRACTION" or (declared is None and base_embeds):
        return _embedding(adapter, base, pooling)
    return Task("generate")


def _head_rows(adapter: Adapter, value_head: ValueHead | None) -> int:
    """Return the number of rows in the adapter's own head, or 0 if it has none. A value head has one row."""
    for key, tensor in adapter.heads.items():
        if key.endswith(".weight") and tensor.shape:
            return tensor.shape[0]
    return 0 if value_head is None else 1


def _classification(labels: int, base: BaseModel | None) -> Task:
    architecture = ""
    score_count = labels
    if base:
        architecture = base.architecture or ""
        score_count = labels or base.labels
        if base.pooling:
            return Task("other", "it classifies with an embedding model")
        if not _CLASSIFIES.search(architecture):
            return Task("other", f"it classifies with {architecture}")

    if not labels and not architecture.endswith("ForSequenceClassification"):
        return Task("other", "its task_type is SEQ_CLS, and it has no classification head")
    return Task("classify", labels=labels, raw_scores=score_count == 1)


def _has_generating_names(adapter: Adapter) -> bool:
    return any(pair.module.startswith("model.") for pair in adapter.pairs)


def _embedding(adapter: Adapter, base: BaseModel | None, pooling: Pooling | None) -> Task:
    base_pooling = base.pooling if base else None
    for candidate in (pooling, base_pooling):
        if candidate and candidate.unknown:
            return Task("other", f"the embedding model has {candidate.unknown[0]}")

    if base:
        architecture = base.architecture or ""
        if not _EMBEDS.search(architecture):
            return Task("other", f"it embeds with {base.architecture}")
        if base.settings.get("use_bidirectional_attention") and architecture.endswith("ForCausalLM"):
            return Task("other", f"it embeds with {base.architecture} and use_bidirectional_attention")

    pooling = pooling or base_pooling
    if pooling is None and _has_generating_names(adapter):
        return Task("other", "its task_type is FEATURE_EXTRACTION, and its modules are named as for generating text")
    return Task("embed", pooling=pooling)
