"""Draw the README's picture: python -m tools.picture FILE

Two ZeRO-3 ranks train without the callback and save the usual, broken way. The commands then run on that.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from tests.support import systems

COLUMNS = 112
COMMANDS = (
    "servable-lora verify runs/pirate",
    "servable-lora fix runs/pirate --shards runs/pirate/checkpoint-4 --out fixed",
)


def train(output: Path) -> None:
    import torch
    import transformers

    from benchmarks.saves import lora_model
    from tests.support import cpu_ranks, modes, tiny

    cpu_ranks.allow_deepspeed()
    model = lora_model(torch.bfloat16)
    args = transformers.TrainingArguments(
        **modes.settings("zero3", output, zero={"stage3_param_persistence_threshold": 10_000})
    )
    trainer = transformers.Trainer(model=model, args=args, train_dataset=tiny.token_rows())
    trainer.train()
    model.save_pretrained(output, is_main_process=args.should_save)


def draw(folder: Path) -> str:
    ranks = [*systems.torchrun("train", 2), "-m", "tools.picture", folder / "runs/pirate"]
    systems.finish(systems.start(ranks, folder / "log", HF_HUB_OFFLINE="0"), folder / "log")
    console = Console(record=True, width=COLUMNS)
    terminal = os.environ | {"FORCE_COLOR": "1", "COLUMNS": str(COLUMNS)}
    for command in COMMANDS:
        words = [sys.executable, "-m", "servable_lora", *shlex.split(command)[1:]]
        output = subprocess.run(words, cwd=folder, env=terminal, stdout=subprocess.PIPE, text=True).stdout
        console.print(Text.assemble("\n" * (command != COMMANDS[0]), ("$ ", "dim"), (command, "bold cyan")))
        console.print(Text.from_ansi(output.replace(str(folder), "/home/me").rstrip()))
    before, _, rest = CONSOLE_SVG_FORMAT.partition("@font-face")  # a picture should fetch no fonts
    template = before + rest[rest.index(".{unique_id}-matrix") :].replace("Fira Code", "DejaVu Sans Mono, Menlo")
    return console.export_svg(title="", code_format=template, unique_id="terminal")


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            Path(sys.argv[1]).write_text(draw(Path(scratch)))
