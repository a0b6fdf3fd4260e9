"""For an SGLang that the product starts, on a machine without a GPU."""

import gc
import runpy
from pathlib import Path

gc.set_threshold(100_000)  # its imports make many objects, and no garbage
runpy.run_path(str(Path(__file__).parents[3] / "src/servable_lora/engines/sglang/scripts/without_gpu.py"))["prepare"]()
