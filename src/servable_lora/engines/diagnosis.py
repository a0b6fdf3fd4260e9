"""Finding known errors in an engine's log."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from servable_lora.errors import NotRunError


class KnownError(NamedTuple):
    name: str
    fault: Literal["adapter", "environment", "command"]
    texts: tuple[str, ...]
    """Any of these shows it. `A … B` means that the log holds both, anywhere."""
    cause: str
    remedy: str
    symptom: bool = False
    """It follows from other causes, and is named only where none of them shows."""
    unless: str | None = None
    """A more specific error whose text contains this one's."""


_NOISE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]|\\(?:[nrt]|xa0|u00a0)|&(?:nbsp|quot|#\d+);")
_IGNORED = bytes([*b" \t\n\r\v\f\\'\"", *range(128, 256)])  # which includes no-break spaces and curly quotes
_BARE_ERROR = 200  # a text this short is an adapter's error alone, without the lines that would mention LoRA


def _squeeze(text: bytes) -> bytes:
    """The known texts are ASCII, so without spaces and other bytes, all encodings and line breaks read alike."""
    return _NOISE.sub(b"", text.replace(b"\0", b"")).translate(None, _IGNORED).lower()


def diagnose(known: Sequence[KnownError], log: bytes | Iterable[bytes]) -> list[KnownError]:
    """The errors that a log shows, the most likely root cause first."""
    wanted = {part: _squeeze(part.encode()) for each in known for text in each.texts for part in text.split(" … ")}
    found, window, size = set(), b"", 0
    for piece in [log] if isinstance(log, bytes) else log:
        window, size = window[-2000:] + piece, size + len(piece)
        squeezed = _squeeze(window)
        found |= {part for part, bare in wanted.items() if bare in squeezed}
    found |= {"lora"} if size < _BARE_ERROR else set()
    shown = [each for each in known if any(found.issuperset(text.split(" … ")) for text in each.texts)]
    shown = [each for each in shown if each.unless not in [other.name for other in shown]]
    return [each for each in shown if not each.symptom] or shown[:1]


def explain_failure(
    known: Sequence[KnownError], what: str, log: str, otherwise: str = "Run `servable-lora doctor`."
) -> NotRunError:
    """`what` went wrong, for the reason that the log gives. `otherwise` is the remedy for an unknown reason."""
    if causes := diagnose(known, log.encode(errors="replace")):
        return NotRunError(f"{what}. {causes[0].cause}", causes[0].remedy)
    error = last_error(log)
    return NotRunError(f"{what} ({error})." if error else f"{what}.", otherwise)


def last_error(log: str) -> str | None:
    """The last exception in a log, unless it points to another, a warning quotes it, or a clean-up has raised it."""
    found, is_ignored = None, False
    for line in log.splitlines():
        error = re.search(r"\b\w*(?:Error|error|Exception): .*", line)
        if "Exception ignored" in line:
            is_ignored = True
        elif error and is_ignored:
            is_ignored = False
        elif error and "See root cause" not in line and " WARNING " not in line:
            found = error[0][:300].rstrip(". ")
    return found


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
)
"""Those that every engine gives in the same words, since they come from the Hub's client."""
