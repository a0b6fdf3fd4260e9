"""Finding known errors in an engine's log."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from servable_lora.errors import NotRunError


class KnownError(NamedTuple):
    name: str
    fault: Literal["adapter", "environment", "command", "server", "trainer"]
    texts: tuple[str, ...]
    """Any one of these texts in a log shows the error. `A … B` means that the log holds both parts, anywhere."""
    cause: str
    remedy: str
    symptom: bool = False
    """Whether the error follows from other causes. It is then named only if the log shows none of them."""
    unless: tuple[str, ...] = ()
    """The names of the errors that explain the same text better."""
    step: tuple[str, ...] = ()
    """If other causes give the same text: what shows that it came from this cause's step. Any one is enough."""
    needs_lora_flags: bool = False
    """Whether the remedy is to start the server with the flags that the adapter needs."""


class Diagnosis(NamedTuple):
    causes: list[KnownError]
    """The errors that the log shows, with the most likely root cause first."""
    possible: list[KnownError]
    """If it shows none: those that give a text in it, at a step that it does not show."""


_NOISE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]|\\(?:[nrt]|xa0|u00a0)|&(?:nbsp|quot|#\d+);")
_IGNORED = bytes([*b" \t\n\r\v\f\\'\"", *range(128, 256)])  # which includes no-break spaces and curly quotes
_BARE_ERROR = 200  # a text this short is an adapter's error alone, without the lines that would mention LoRA


def _squeeze(text: bytes) -> bytes:
    """Return `text` in lower case, without escapes, spaces, quotes and bytes that are not ASCII.

    The known texts are ASCII, so after this all encodings and line breaks read alike.
    """
    without_nulls = text.replace(b"\0", b"")
    without_noise = _NOISE.sub(b"", without_nulls)
    return without_noise.translate(None, _IGNORED).lower()


def diagnose(known: Sequence[KnownError], log: bytes | Iterable[bytes], *, step: str = "") -> Diagnosis:
    """Search a log for the known errors. `step` stands for a step that the caller knows it to come from."""
    parts: set[str] = set()
    for error in known:
        for text in (*error.texts, *error.step):
            parts.update(text.split(" … "))

    if isinstance(log, bytes):
        log = [log]
    parts_in_log = _find_parts(parts, log) | {step}

    matching = [error for error in known if _has_any(error.texts, parts_in_log)]
    shown = [error for error in matching if not error.step or _has_any(error.step, parts_in_log)]
    if not shown:
        return Diagnosis([], matching)

    shown_names = {error.name for error in shown}
    specific = [error for error in shown if shown_names.isdisjoint(error.unless)]
    causes = [error for error in specific if not error.symptom]
    return Diagnosis(causes or specific[:1], [])


def _find_parts(parts: set[str], log: Iterable[bytes]) -> set[str]:
    """Return the parts that occur in the log, which is read piece by piece. A very short log counts as naming LoRA."""
    squeezed_parts = {part: _squeeze(part.encode()) for part in parts}
    found = set()
    window = b""
    size = 0
    for piece in log:
        window = window[-2000:] + piece
        size += len(piece)
        squeezed_window = _squeeze(window)
        found |= {part for part, squeezed in squeezed_parts.items() if squeezed in squeezed_window}

    if size < _BARE_ERROR:
        found.add("lora")
    return found


def _has_any(texts: Sequence[str], parts_in_log: set[str]) -> bool:
    return any(parts_in_log.issuperset(text.split(" … ")) for text in texts)


def explain_failure(
    known: Sequence[KnownError], what: str, log: str, otherwise: str = "Run `servable-lora doctor`."
) -> NotRunError:
    """Return an error that says `what` went wrong, with the reason that the log gives.

    `otherwise` is the remedy if the reason is not a known one.
    """
    causes = diagnose(known, log.encode(errors="replace")).causes
    if causes:
        return NotRunError(f"{what}. {causes[0].cause}", causes[0].remedy)

    error = last_error(log)
    if error:
        return NotRunError(f"{what} ({error}).", otherwise)
    return NotRunError(f"{what}.", otherwise)


def last_error(log: str) -> str | None:
    """Return the last exception in a log.

    An exception does not count if it points to another, if a warning quotes it, or if a clean-up has raised it.
    """
    last = None
    ignore_next = False
    for line in log.splitlines():
        if "Exception ignored" in line:
            ignore_next = True
            continue

        error = re.search(r"\b\w*(?:Error|error|Exception): .*", line)
        if error is None:
            continue
        if ignore_next:
            ignore_next = False
        elif "See root cause" not in line and " WARNING " not in line:
            last = error[0][:300].rstrip(". ")
    return last


LOAD_REQUEST = "in load_lora_adapter"
"""The step of an error with which a server has answered a request to load an adapter."""

BASE_MODEL_ERRORS = (
    KnownError(
        "unknown-revision",
        "environment",
        ("RevisionNotFoundError", "is not a valid git identifier"),
        "The Hub does not know the base model's revision. Many mirrors know only branch names, and no commits.",
        "Get the model with `hf download`. `servable-lora serve` then starts the server on its folder in the cache.",
    ),
    KnownError(
        "unreachable-hub",
        "environment",
        ("LocalEntryNotFoundError", "We couldn't connect to"),
        "A file of the base model is not in the Hub cache, and the Hub or its mirror cannot be reached.",
        "Check HF_ENDPOINT and HF_HUB_OFFLINE, or copy the model to this machine and pass its folder with --base.",
    ),
    KnownError(
        "no-model-config",
        "command",
        (
            "No supported config format found in",
            "Invalid repository ID or local directory specified",
            "does not appear to have a file named config.json",
            "Should have a `model_type` key in its config.json",
        ),
        "The folder that was given as the model has no config.json of a model. Most often it is an adapter's folder, "
        "which holds no base model.",
        "Give the server the base model as the model, and the adapter through --lora-modules or "
        "--lora-paths. `servable-lora serve ADAPTER --print` shows the command.",
    ),
    KnownError(
        "transformers-4",
        "environment",
        (
            "Tokenizer class TokenizersBackend does not exist",
            "_set_model_specific_special_tokens … 'list' object has no attribute 'keys'",
        ),
        "The server has transformers 4, which cannot load a tokenizer that transformers 5 has saved.",
        "Use a release that takes transformers 5. For an adapter's tokenizer, `servable-lora fix` with the server's "
        "version writes one that loads in both.",
    ),
    KnownError(
        "damaged-model",
        "environment",
        ("Error while deserializing header",),
        "A safetensors file of the base model is truncated, or is a Git LFS pointer.",
        "Download the base model again.",
        step=("in load_weights", "safetensors_weights_iterator"),
    ),
)
"""The errors that every engine gives in the same words, since they come from the libraries that load a model."""
