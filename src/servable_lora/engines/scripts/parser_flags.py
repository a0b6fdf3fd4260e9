"""Reading a server's flags from its own argument parser. `engines/command_line.py` defines the form of the result."""

import argparse
from typing import Any


def flags_of(parser: argparse.ArgumentParser) -> dict[str, dict[str, Any]]:
    """Return a description of each of the parser's flags, by the flag's long name."""
    flags = {}
    for action in parser._actions:
        if action.option_strings and action.dest != "help":
            name, flag = _describe(parser, action)
            flags[name] = flag
    return flags


def _describe(parser: argparse.ArgumentParser, action: argparse.Action) -> tuple[str, dict[str, Any]]:
    """Return the flag's long name and its description, without the fields that have their default value."""
    spellings = [word for word, owner in parser._option_string_actions.items() if owner is action]  # hidden ones too
    name = next(word for word in action.option_strings if word.startswith("--"))
    off = []
    if isinstance(action, argparse.BooleanOptionalAction):
        off = [word for word in spellings if not _turns_on(parser, action, word)]

    flag = {
        "aliases": [word for word in spellings if word not in (name, *off)],
        "off": off,
        "takes": None if action.nargs in (None, 1) else str(action.nargs),
        "choices": sorted(map(str, action.choices or ())),
    }
    return name, {key: value for key, value in flag.items() if value}


def _turns_on(parser: argparse.ArgumentParser, action: argparse.Action, spelling: str) -> bool:
    parsed = argparse.Namespace()
    action(parser, parsed, [], spelling)
    return bool(getattr(parsed, action.dest))
