"""Published models. The tests themselves run offline."""

import os
import subprocess
import sys


def download(name):
    code = f"import huggingface_hub as h; print(h.snapshot_download({name!r}, allow_patterns=['*.json', 'model.s*']))"
    return subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, text=True
    ).strip()
