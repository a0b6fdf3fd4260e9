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
    signal.signal(signal.SIGTERM, lambda *_: None)  # it is sent to the whole group, and the command may need a while
    process = subprocess.Popen(command)
    while os.getppid() == int(parent):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(0.2)
    os.killpg(0, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    os.killpg(0, signal.SIGKILL)
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
