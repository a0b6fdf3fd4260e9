"""Reading a server's flags from its own argument parser. `engines/command_line.py` has their form."""

import argparse
from typing import Any


def flags_of(parser: argparse.ArgumentParser) -> dict[str, dict[str, Any]]:
    return dict(
        _describe(parser, action) for action in parser._actions if action.option_strings and action.dest != "help"
    )


def _describe(parser: argparse.ArgumentParser, action: argparse.Action) -> tuple[str, dict[str, Any]]:
    spellings = [word for word, meant in parser._option_string_actions.items() if meant is action]  # hidden ones too
    name = next(word for word in action.option_strings if word.startswith("--"))
    off = []
    if isinstance(action, argparse.BooleanOptionalAction):
        off = [word for word in spellings if not _sets(parser, action, word)]
    flag = {
        "aliases": [word for word in spellings if word not in (name, *off)],
        "off": off,
        "takes": "1" if action.nargs is None else str(action.nargs),
        "choices": sorted(map(str, action.choices or ())),
    }
    return name, {key: value for key, value in flag.items() if value and (key, value) != ("takes", "1")}


def _sets(parser: argparse.ArgumentParser, action: argparse.Action, spelling: str) -> bool:
    action(parser, parsed := argparse.Namespace(), [], spelling)
    return bool(getattr(parsed, action.dest))
