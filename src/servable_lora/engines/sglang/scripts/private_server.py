"""Run SGLang's server for a smoke test: python private_server.py FLAGS

The API key comes from the environment, since other users can read a command line. The ranks find each other through a
file, since torch would otherwise listen for them on every address.
"""

import os
import runpy
import sys
import tempfile

if __name__ == "__main__":
    key = os.environ["SGLANG_API_KEY"]
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        runpy.run_module("sglang.launch_server", run_name="__main__")
