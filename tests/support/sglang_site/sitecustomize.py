"""For an SGLang that the product starts, on a machine without a GPU."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[3] / "src/servable_lora/engines/sglang/scripts/without_gpu.py"))["prepare"]()
