"""Reading a server's flags from its own argument parser. `engines/command_line.py` has their form.

python -m tools.facts.flags FOLDER      records those of the installed SGLang
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any


def write(parser: argparse.ArgumentParser, path: Path) -> None:
    actions = [action for action in parser._actions if action.option_strings and action.dest != "help"]
    flags = dict(sorted(_describe(parser, action) for action in actions))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(flag)}" for name, flag in flags.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{lines}\n}}\n")


def _describe(parser: argparse.ArgumentParser, action: argparse.Action) -> tuple[str, dict[str, Any]]:
    spellings = [word for word, meant in parser._option_string_actions.items() if meant is action]  # hidden ones too
    name = next(word for word in action.option_strings if word.startswith("--"))
    off = []
    if isinstance(action, argparse.BooleanOptionalAction):
        off = [word for word in spellings if not _sets(parser, action, word)]
    flag = {
        "aliases": [word for word in spellings if word not in (name, *off)],
        "off": off,
        "takes": {None: "1", 0: "0"}.get(action.nargs, str(action.nargs)),
        "choices": sorted(map(str, action.choices or ())),
    }
    return name, {key: value for key, value in flag.items() if value and (key, value) != ("takes", "1")}


def _sets(parser: argparse.ArgumentParser, action: argparse.Action, spelling: str) -> bool:
    action(parser, parsed := argparse.Namespace(), [], spelling)
    return bool(getattr(parsed, action.dest))


if __name__ == "__main__":
    import sglang
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(own := argparse.ArgumentParser())
    write(own, Path(sys.argv[1], "flags", f"{sglang.__version__}.json"))
