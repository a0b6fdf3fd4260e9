"""Running a server in the foreground, and saying why if it does not start."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import IO, BinaryIO, NamedTuple

from servable_lora.engines import registry
from servable_lora.engines.diagnosis import diagnose, last_error
from servable_lora.rules import EngineModel
from servable_lora.smoke.children import kill_group, watched
from servable_lora.text import printable

HOLD_SECONDS = 60
"""How long a traceback is held back. If the server is still running by then, the traceback is shown."""
_TRACEBACK = b"Traceback (most recent call last)"
_STARTED = b"Application startup complete"
_KEPT_LINES = 10_000


class _Line(NamedTuple):
    stream: BinaryIO
    text: bytes


class _Output:
    """Shows the server's lines. Until it has started, a traceback and what follows it are held back."""

    def __init__(self) -> None:
        self.has_started = False
        self.log: deque[bytes] = deque(maxlen=_KEPT_LINES)
        self._held: list[_Line] = []
        self._held_until = 0.0

    def add(self, line: _Line) -> None:
        self.log.append(line.text)
        if _STARTED in line.text:
            self.has_started = True
        if _TRACEBACK in line.text and not self._held:
            self._held_until = time.monotonic() + HOLD_SECONDS
        self._held.append(line)

    def show(self, *, everything: bool = False) -> None:
        if not (everything or self.has_started or time.monotonic() >= self._held_until):
            return
        for line in self._held:
            with contextlib.suppress(OSError):  # a closed terminal is no reason to end the server
                line.stream.write(line.text)
                line.stream.flush()
        self._held.clear()


def run_server(engine: EngineModel, command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Run the command until it ends, and return its exit status. It gets our signals, and ends if we are killed."""
    process = subprocess.Popen(
        watched(command),
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    stopped = threading.Event()

    def stop(_number: int, _frame: object) -> None:
        stopped.set()
        process.terminate()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)

    output = _follow(process)
    kill_group(process)  # a worker that outlives its server would keep the GPU's memory

    if process.returncode == 0 or output.has_started or stopped.is_set():
        output.show(everything=True)
    else:
        print(_why_not_started(engine, b"".join(output.log), process.returncode), file=sys.stderr)
    return process.returncode


def _follow(process: "subprocess.Popen[bytes]") -> _Output:
    """Show the output until the process has ended."""
    lines: queue.SimpleQueue[_Line] = queue.SimpleQueue()

    def read(pipe: IO[bytes], stream: BinaryIO) -> None:
        for text in pipe:
            lines.put(_Line(stream, text))

    for pipe, stream in [(process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)]:
        threading.Thread(target=read, args=[pipe, stream], daemon=True).start()

    output = _Output()
    while True:
        has_ended = process.poll() is not None
        try:
            output.add(lines.get(timeout=0.2))
        except queue.Empty:
            if has_ended:
                return output
        output.show()


def _why_not_started(engine: EngineModel, log: bytes, status: int) -> str:
    error = last_error(log.decode(errors="replace")) or f"It ended with status {status}"
    lines = [f"{engine.name} did not start.", f"  {printable(error)}."]

    causes = diagnose(registry.find(engine.key).known_errors, log).causes
    if causes:
        lines += [f"  {causes[0].cause}", f"  {causes[0].remedy}"]

    with (
        contextlib.suppress(OSError),
        tempfile.NamedTemporaryFile(prefix="server-", suffix=".log", delete=False) as file,
    ):
        file.write(log)
        lines.append(f"Its whole output is in {file.name}.")
    return "\n".join(lines)
