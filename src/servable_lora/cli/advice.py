"""The commands that a report ends with."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from servable_lora.errors import ReadError
from servable_lora.model.files import read_object
from servable_lora.report import AdapterReport, Report
from servable_lora.target.flags import parse_flags

_FIX = re.compile(r"`servable-lora fix((?: --merge| --shards CHECKPOINT| --config FILE)*)`")


def next_steps(report: Report, arguments: Mapping[str, object]) -> Iterator[tuple[str, Sequence[str]]]:
    """A heading and a command each: to repair the last adapter, and to serve the last that is servable.

    `arguments` are those of the call that made the report, which a repair needs again.
    """
    adapters = report.adapters

    def name(adapter: AdapterReport) -> str:
        return "it" if len(adapters) == 1 else adapter.path

    if repair := _repair(adapters[-1], adapters[:-1], arguments):
        yield f"Repair {name(adapters[-1])} with", repair
    if servable := next((adapter for adapter in reversed(adapters) if adapter.serve), None):
        assert servable.serve is not None
        yield f"Serve {name(servable)} with", servable.serve.argv


def _repair(adapter: AdapterReport, others: Sequence[AdapterReport], arguments: Mapping[str, object]) -> list[str]:
    """The first form of `fix` that the remedies name, if each error has one."""
    named = [_FIX.search(finding.remedy) for finding in adapter.findings if finding.severity == "error"]
    if not named or not all(named):
        return []
    flags = list(dict.fromkeys(word for match in named if match for word in match[1].split()))
    checkpoints = [other.path for other in others if Path(other.path).parent == Path(adapter.path)]
    if "CHECKPOINT" in flags and checkpoints and _has_final_weights(Path(checkpoints[-1])):
        flags[flags.index("CHECKPOINT")] = checkpoints[-1]
    for name, value in arguments.items():
        if isinstance(value, str) and (flag := f"--{name.replace('_', '-')}") not in flags:
            flags += [flag, shlex.join(parse_flags(value).argv) if name == "vllm_args" else value]  # without its keys
    stem = "merged" if "--merge" in flags else "fixed"
    outs = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    inside = Path.cwd().is_relative_to(os.path.realpath(adapter.path))  # `fix` writes nothing into its input
    above = os.path.relpath(Path(os.path.realpath(adapter.path)).parent) if inside else ""
    out = next(path for name in outs if not os.path.lexists(path := os.path.join(above, name)))  # noqa: PTH118
    return ["servable-lora", "fix", adapter.path, *flags, "--out", out]


def _has_final_weights(checkpoint: Path) -> bool:
    """It is from the last step, and no better one may have been loaded since."""
    try:
        state = read_object(checkpoint / "trainer_state.json")
    except ReadError:
        return False
    best = state.get("best_model_checkpoint") or checkpoint
    return bool(state.get("global_step", 0) == state.get("max_steps")) and Path(str(best)).name == checkpoint.name
