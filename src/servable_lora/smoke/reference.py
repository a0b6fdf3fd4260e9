"""Compute the trained model's output with transformers and PEFT: the probe where the callback recorded none, and the
answers of the user's chats.
"""

import importlib.util
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.evidence import Probe, Reference, ScoredChat
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.comparison.parity import beginnings
from servable_lora.comparison.predictions import ANSWER_TOKENS, SHOWN_ANSWERS
from servable_lora.comparison.trained import TrainedSide
from servable_lora.errors import NotRunError, ReadError
from servable_lora.formats.chat_files import OwnChat
from servable_lora.rules import Check
from servable_lora.smoke.children import SCRIPTS, run_script


def recorded(check: Check) -> Reference:
    """Return the probe from the adapter's training, if there is one for its task."""
    probe = check.facts.probe
    if probe and probe.task == check.task.kind:
        return Reference(probe)
    return Reference(why_missing="no manifest records its output")


def compute(checks: Sequence[Check], token_ids: list[int], timeout: float, trust_remote_code: bool) -> list[Reference]:
    """Return each adapter's probe, or the reason why it has none. The adapters must share a base and a task."""
    request = {"token_ids": token_ids, "lengths": beginnings(token_ids)}
    references = []
    for reply in _run_peft(checks, request, timeout, trust_remote_code):
        references.append(_with_probe(Reference(), reply))
    return references


def thorough(
    check: Check,
    known: Reference,
    chats: tuple[OwnChat, ...],
    timeout: float,
    trust_remote_code: bool,
    probe_ids: Sequence[int] = (),
) -> Reference:
    """Return the reference for a comparison of all that can be compared. With `probe_ids`, compute the probe too."""
    reference = known._replace(chats=chats, is_thorough=True)
    generates = check.task.kind == "generate"
    request: dict[str, Any] = {
        "token_ids": list(probe_ids),
        "lengths": beginnings(probe_ids),
        "whole_adapter": generates,
        "may_use_gpu": generates,
    }
    if chats:
        try:
            request |= _chats_request(TrainedSide(check, reference))
        except ReadError as error:
            reference = reference._replace(why_unscored=str(error))
    if not (probe_ids or request.get("chats")):
        return reference

    (reply,) = _run_peft([check], request, timeout, trust_remote_code)
    if probe_ids:
        reference = _with_probe(reference, reply)
    if not request.get("chats"):
        return reference
    if isinstance(reply, _Failure):
        return reference._replace(why_unscored=reply.reason)
    return reference._replace(scored_chats=reply.chats)


class _Reply(msgspec.Struct):
    probe: Probe | None
    chats: tuple[ScoredChat, ...]


class _Failure(NamedTuple):
    reason: str


def _with_probe(reference: Reference, reply: _Reply | _Failure) -> Reference:
    if isinstance(reply, _Failure):
        return reference._replace(why_missing=reply.reason)
    if reply.probe is None or not reply.probe.is_finite:
        return reference._replace(why_missing="the model gives NaN in transformers")
    return reference._replace(probe=reply.probe, why_missing="")


def _chats_request(trained: TrainedSide) -> dict[str, Any]:
    """Raises `ReadError` if the token ids of the chats are not known."""
    if trained.check.task.kind != "generate":
        raise ReadError("the model does not generate text")
    chats = trained.reference.chats
    prompts = trained.prompt_ids()
    if prompts is None or trained.codec is None or not all(prompts):
        raise ReadError("the tokenizer.json of training is not on this machine")

    items = []
    for number, (own, prompt) in enumerate(zip(chats, prompts, strict=True)):
        answer = trained.codec.encode(own.answer)[:ANSWER_TOKENS]
        items.append({"prompt": prompt, "answer": answer, "is_shown": number < SHOWN_ANSWERS})

    stop_ids = list(trained.check.base.stop_ids) if trained.check.base else []
    if trained.stop_token_id is not None:
        stop_ids.append(trained.stop_token_id)
    return {"chats": items, "stop_ids": stop_ids, "answer_tokens": ANSWER_TOKENS}


def _why_peft_cannot_run(check: Check, folder: Path | None) -> str | None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
        return "this Python lacks torch, transformers or PEFT"
    if folder is None or not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        return "the base model's weights are not on this machine"
    if check.task.kind == "embed" and check.task.pooling is None:
        return "no file shows how training pooled the tokens"
    if changes_base(check.facts.init):
        return f"the adapter is for base weights that {check.facts.init} has changed (`servable-lora fix` converts it)"
    return None


def _run_peft(
    checks: Sequence[Check], wanted: dict[str, Any], timeout: float, trust_remote_code: bool
) -> Sequence[_Reply | _Failure]:
    check = checks[0]
    base = check.base
    if base is None:
        return [_Failure("the base model is not known")] * len(checks)
    folder = local_folder(base.id, base.revision)
    obstacle = _why_peft_cannot_run(check, folder)
    if obstacle:
        return [_Failure(obstacle)] * len(checks)

    paths = [str(check.folder.absolute()) for check in checks]
    request = {
        "base": str(folder),
        "parameters": base.parameters,
        "free_memory": _free_memory(),
        "trust_remote_code": trust_remote_code,
        "adapters": paths,
        "task": check.task.kind,
        "pooling": check.task.pooling.type if check.task.pooling else None,
        "chats": [],
        "whole_adapter": False,
        "may_use_gpu": False,
    }
    script = SCRIPTS / "probe.py"
    try:
        replies = run_script(check.engine, sys.executable, script, request | wanted, timeout, "Running the base model")
    except NotRunError as error:
        return [_Failure(error.detail.rstrip("."))] * len(checks)
    return [_decode(replies[path], path) for path in paths]


def _decode(reply: object, path: str) -> _Reply | _Failure:
    """The script replies with its results, or with the text of its error."""
    if isinstance(reply, str):
        return _Failure(reply.replace(path, Path(path).name).rstrip("."))
    return msgspec.convert(reply, _Reply)


def _free_memory() -> float:
    """Return the free memory in bytes, within a container's limit. It is infinite if it cannot be found out."""
    return min(_free_on_machine(), _free_in_container())


def _free_on_machine() -> float:
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return math.inf
    available = re.search(r"MemAvailable: +(\d+)", meminfo.read_text())
    if not available:
        return math.inf
    return 1024 * int(available[1])


def _free_in_container() -> float:
    cgroup = Path("/sys/fs/cgroup")
    if not (cgroup / "memory.max").exists():
        return math.inf
    limit = (cgroup / "memory.max").read_text().strip()
    if not limit.isdigit():
        return math.inf

    anonymous = re.search(r"^anon (\d+)", (cgroup / "memory.stat").read_text(), re.MULTILINE)
    used = int(anonymous[1]) if anonymous else 0
    return int(limit) - used
