"""Run a command, and end it with all of its children if the process that asked for it dies.

    python watchdog.py PARENT_PID COMMAND...

It must be started as the leader of a new process group.
"""

import contextlib
import os
import signal
import subprocess
import sys


def main(parent: str, *command: str) -> int:
    early_signals: list[int] = []  # without a handler, one of these would end us and leave the command running
    signal.signal(signal.SIGTERM, lambda number, _frame: early_signals.append(number))
    process = subprocess.Popen(command)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # the command may need a while to end
    if early_signals:
        process.terminate()

    while os.getppid() == int(parent):
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(0.2)
            if status < 0:
                return 128 - status  # as a shell reports a signal
            return status

    os.killpg(0, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    os.killpg(0, signal.SIGKILL)
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
