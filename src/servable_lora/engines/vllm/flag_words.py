"""The words of a `vllm serve` command, which vllm/utils/argparse_utils.py reads alike in every version."""

import itertools
from collections.abc import Sequence

from servable_lora.engines.command_line import CommandLine, options_of

COMMAND_LINE = CommandLine("vLLM", ("--model",), ("--api-key", "--hf-token"))


def server_flags(argv: Sequence[str]) -> list[str] | None:
    """Return the flags in the command line of vLLM's own process, without the model, or None for another program."""
    is_vllm = list(argv[1:2]) == ["serve"] or "/vllm/entrypoints/" in argv[0]
    if not is_vllm:
        return None

    from_first_flag = list(itertools.dropwhile(lambda word: not word.startswith("-"), argv[1:]))
    words: list[str] = []
    for option in options_of(from_first_flag):
        if option[0] != "--model":
            words += option
    return words
