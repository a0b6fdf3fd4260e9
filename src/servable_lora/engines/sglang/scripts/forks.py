"""Import SGLang once, and fork a server for each line of input. That saves 15 s at each start.

    python forks.py DESCRIPTOR

It writes a line about the installation to that file descriptor, and then each server's process id. When it ends, it
kills the servers.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[2] / "scripts"))

import parser_flags
import psutil
import without_gpu


def describe_installation() -> dict[str, Any]:
    without_gpu.prepare()
    with contextlib.suppress(ImportError):  # in a release that has moved them, models with experts stay unknown
        without_gpu.interpret_experts()
    import sglang.srt.entrypoints.http_server
    from sglang.srt.models.registry import ModelRegistry
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return {
        "version": sglang.__version__,
        "flags": parser_flags.flags_of(parser),
        "registered": list(ModelRegistry.models),
    }


def wait_for_request(descriptor: int) -> Any:
    """Fork for each line of input, and return that line's request in the child. The parent never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    launcher_pid = os.getpid()
    replies = os.fdopen(descriptor, "w", buffering=1)
    try:
        print(json.dumps(describe_installation()), file=replies)
        for line in sys.stdin:
            pid = os.fork()
            if pid == 0:
                os.setsid()
                return json.loads(line)
            print(pid, file=replies)
        sys.exit(0)
    finally:
        if os.getpid() == launcher_pid:
            _kill_servers()


def _kill_servers() -> None:
    for server in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            server.kill()


def serve(flags: list[str], log: str, cwd: str, variables: dict[str, str]) -> None:
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None

    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)

    os.chdir(cwd)
    os.environ.update(variables)
    sys.argv[1:] = flags
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    serve(**wait_for_request(int(sys.argv[1])))
