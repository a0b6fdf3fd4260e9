"""Our section of the model card that PEFT or a trainer has written. The rest of the card is never changed."""

import re
from collections.abc import Sequence
from pathlib import Path

from servable_lora.storage import atomic

CARD_FILE = "README.md"

_BEGIN = b"<!-- servable-lora: begin. Each save writes this section again. -->"
_END = b"<!-- servable-lora: end -->"
# If the user has deleted an end mark, their text between two sections must not count as ours.
_SECTION = re.compile(
    rb"(?:\r?\n)?%(begin)s((?:(?!%(begin)s).)*?)%(end)s(?:\r?\n)?"
    % {b"begin": re.escape(_BEGIN), b"end": re.escape(_END)},
    re.DOTALL,
)


def read_section(folder: Path) -> list[str]:
    """Return the lines of our section. There are none if the folder has no card, or the card no section."""
    card = folder / CARD_FILE
    if not card.is_file():
        return []
    found = _SECTION.search(card.read_bytes())
    if found is None:
        return []
    return found[1].decode(errors="replace").strip().splitlines()


def write_section(folder: Path, lines: Sequence[str]) -> None:
    """Put these lines in the place of our section, or remove it if there are none. No card is created."""
    card = folder / CARD_FILE
    if not card.is_file():
        return

    section = b""
    if lines:
        text = "\n".join(lines).encode()
        section = b"\n%s\n\n%s\n\n%s\n" % (_BEGIN, text, _END)

    old = card.read_bytes()
    found = _SECTION.search(old)
    if found:
        new = old[: found.start()] + section + old[found.end() :]
    else:
        new = old + section
    if new != old:
        atomic.write(card, new)


def mark_as_unverified(folder: Path) -> None:
    """Take the verdict out of the section, which keeps its place in the card."""
    if read_section(folder):
        write_section(folder, ["<!-- This save has not been verified. -->"])
