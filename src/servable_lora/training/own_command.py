"""Running `servable-lora` in a process of its own, which can be stopped, and whose memory is not the trainer's."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import msgspec

from servable_lora.artifacts.report import Report


def run_own_command(arguments: Sequence[str], seconds: float, *, outlives_trainer: bool = False) -> Report:
    """Run the command and return its report. Raises `subprocess.TimeoutExpired`, or `RuntimeError` if it prints none.

    With `outlives_trainer`, an interrupt of the trainer does not reach it. Its output therefore goes to files, since a
    write to a pipe would fail once the trainer has ended.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.run(
            [sys.executable, "-m", "servable_lora", *arguments, "--json"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=outlives_trainer,
            timeout=seconds,
        )
        output.seek(0)
        printed = output.read()
        if not printed:
            errors.seek(0)
            last_lines = errors.read().decode(errors="replace").strip()[-500:]
            raise RuntimeError(last_lines or f"status {process.returncode}")

    result = json.loads(printed)
    if "error" in result:
        raise RuntimeError(result["error"])
    return msgspec.convert(result, Report)
