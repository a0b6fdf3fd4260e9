"""Find the examples in rows that truncation or packing has cut."""

import itertools
from collections.abc import Sequence

from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows.batches import Row
from servable_lora.training.rows.frames import Frame


def as_examples(rows: Sequence[Row], setup: PromptSetup, frame: Frame | None) -> list[Row]:
    """Mark the rows that may have been cut. If packing has made blocks that begin anywhere, find their examples."""
    longest = max(len(row.ids) for row in rows)
    marked = [row._replace(may_be_cut=len(row.ids) == longest) for row in rows]
    if not _are_blocks(marked, setup, frame):
        return marked

    examples = []
    for row in marked:
        examples += _examples_in(row._replace(may_be_cut=True, is_from_block=True), setup, frame)
    return [row for row in examples if any(row.in_loss)]


def _are_blocks(rows: Sequence[Row], setup: PromptSetup, frame: Frame | None) -> bool:
    """Whether rows begin at any place in their examples, because packing or truncation has cut them to one length."""
    if len({row.ids[0] for row in rows}) == 1:
        return False
    eos = setup.tokenizer.eos_token_id
    if not (frame and frame.shows_in(setup.decode(rows[0].ids))):
        if all(eos in row.ids[:-2] and not row.has_masked_prompt for row in rows):
            return True
        if all(row.has_masked_prompt and row.ids[-1] == eos for row in rows):  # examples that happen to have one length
            return False
    return 2 * sum(row.may_be_cut for row in rows) > len(rows)


def _examples_in(block: Row, setup: PromptSetup, frame: Frame | None) -> list[Row]:
    """Return the block from the template's start on, or in another format the examples that follow an EOS token."""
    start = setup.encode(frame.start)[:-1] if frame else ()
    if len(start) > 1:
        for index in range(len(block.ids)):
            if block.ids[index : index + len(start)] == start:
                return [block.part(index)]

    ends = [index + 1 for index, token in enumerate(block.ids[:-1]) if token == setup.tokenizer.eos_token_id]
    if not ends or (frame and frame.shows_in(setup.decode(block.ids))):
        return [block._replace(has_its_start=False)]
    whole = [block.part(first, last)._replace(may_be_cut=False) for first, last in itertools.pairwise(ends)]
    return [*whole, block.part(ends[-1])]
