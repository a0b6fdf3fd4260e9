"""Print the flags of the installed SGLang, for `sglang_layers.py`."""

import argparse
import json
import runpy
from pathlib import Path

from sglang.srt.server_args import ServerArgs

ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
reader = runpy.run_path(str(Path(__file__).parents[2] / "src/servable_lora/engines/vllm/scripts/parser_flags.py"))
print(json.dumps(reader["flags_of"](parser)))
