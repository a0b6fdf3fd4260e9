"""Import SGLang once, and fork a server for each line of input. That saves 15 s at each start."""

import json
import multiprocessing
import os
import runpy
import signal
import sys

import experts  # noqa: F401
import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401

multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda *args, **kwargs: None
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
replies = os.fdopen(int(sys.argv[1]), "w", buffering=1)

for line in sys.stdin:
    request = json.loads(line)
    if pid := os.fork():
        print(pid, file=replies)
        continue
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(request["cwd"])
    os.environ.update(request["variables"])
    sys.argv[1:] = request["flags"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
    break
