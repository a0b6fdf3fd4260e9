"""The words of a `vllm serve` command, which vllm/utils/argparse_utils.py reads alike in every version."""

import itertools
from collections.abc import Sequence

from servable_lora.engines.command_line import CommandLine, options_of

COMMAND_LINE = CommandLine("vLLM", ("--model",), ("--api-key", "--hf-token"))


def server_flags(argv: Sequence[str]) -> list[str] | None:
    """From the command line of vLLM's own process, without the model. None for any other program."""
    if list(argv[1:2]) != ["serve"] and "/vllm/entrypoints/" not in argv[0]:
        return None
    flags = itertools.dropwhile(lambda word: not word.startswith("-"), argv[1:])
    return [word for option in options_of(list(flags)) if option[0] != "--model" for word in option]
