"""What `compare` says of exports from their weights and from their outputs, and what that costs.

python -m benchmarks.exports [FOLDER], where FOLDER keeps the fine-tunes for another run.
"""

import hashlib
import logging
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.measure import medians, show, timed
from servable_lora import compare
from servable_lora.artifacts.base_model import read_entries
from servable_lora.comparison.predictions import compare_predictions
from servable_lora.comparison.trained import TrainedSide
from servable_lora.engines import registry
from servable_lora.engines.compared.llama_cpp import LlamaCppServer
from servable_lora.formats.chat_files import read_chats
from servable_lora.rules import Check
from servable_lora.smoke import reference
from servable_lora.workflows.reading import Reader
from tests.support import exports, fine_tunes, gguf_servers, hub, tiny

COMMAND = Path(sys.executable).with_name("servable-lora")
LEARNING_RATES = (fine_tunes.STRONG, 2e-4, fine_tunes.WEAK)
RESULTS = {"servable": "same", "unservable": "differs", "inconclusive": "not-compared"}
MARKS = {"same": "passes", "differs": "fails", "not-compared": "inconclusive"}


class InTransformers:
    """Stands for a server, for the exports that no engine runs on a CPU."""

    def __init__(self, folder: Path) -> None:
        model = tiny.load(folder, device_map="cpu")
        if getattr(model, "is_quantized", False):
            model = model.dequantize().float()
        self.model = model

    def predictions(self, ids: Sequence[int], first: int, codec: object) -> Iterator[dict[int, float]]:
        with torch.no_grad():
            rows = self.model(input_ids=torch.tensor([ids])).logits[0, first - 1 : -1].log_softmax(-1)
        for row, token in zip(rows, ids[first:], strict=True):
            yield {token_id: row[token_id].item() for token_id in [*row.topk(20).indices.tolist(), token]}

    def without_adapter(self) -> None:
        return None


def exports_of(base: Path, adapter: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    yield "PEFT, bfloat16", exports.merged(base, adapter, folder / "bfloat16")
    yield "PEFT, float16", exports.merged(base, adapter, folder / "float16", torch.float16)
    for bits in (8, 4):
        quantized = exports.with_bitsandbytes(folder / "bfloat16", folder / f"{bits}-bit", bits)
        yield f"bitsandbytes, {bits} bits", quantized
    gguf = exports.as_gguf(folder / "float16", folder / "model.gguf", splitting="smollm")
    for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
        yield f"GGUF, {kind}", exports.quantized_gguf(gguf, kind)


def from_outputs(trained: TrainedSide, export: Path) -> Any:
    if export.is_dir():
        return compare_predictions(trained, InTransformers(export), lambda done, total: None)
    with gguf_servers.llama_cpp(export, threads="2") as url:
        model = LlamaCppServer(url, lambda: 600).served_model(export.name)
        return compare_predictions(trained, model, lambda done, total: None)


def cell(kept: Any, result: str) -> str:
    return f"{kept.share:.0%} ({kept.low:.0%} to {kept.high:.0%}), {MARKS[result]}"


def estimates(base: Path, adapter: Path, learning_rate: float, folder: Path) -> None:
    (facts,) = Reader().read(adapter)
    check = Check(facts, registry.newest(registry.DEFAULT_KEY))
    chats = read_chats(fine_tunes.ROWS)
    trained = TrainedSide(check, reference.thorough(check, reference.recorded(check), chats, 600, False))
    for name, export in exports_of(base, adapter, folder):
        (row,) = compare(adapter, export).adapters
        outputs = from_outputs(trained, export)
        cells = [cell(row.smoke.kept, RESULTS[row.verdict]), cell(outputs.kept, outputs.adapter.result)]
        print(f"| {learning_rate:g} | {name} | {' | '.join(cells)} |", flush=True)


def cost(base: Path, adapter: Path, export: Path) -> None:
    files = [adapter / "adapter_model.safetensors", base / "model.safetensors"]
    files.append(export / "model.safetensors" if export.is_dir() else export)

    def hash_all() -> None:
        for path in files:
            with path.open("rb") as file:
                hashlib.file_digest(file, "sha256")

    ours, hashing = medians(lambda: compare(adapter, export), hash_all, rounds=3)
    ratio = ours / hashing
    show(export.name, f"{ours:.2f} s", f"{hashing:.2f} s for SHA-256", f"{ratio:.1f} times", ratio <= 3)

    largest = 4 * max(math.prod(entry.shape) for entry in read_entries(base).values())
    code = "import sys, servable_lora; servable_lora.compare(*sys.argv[1:])"
    extra = timed(sys.executable, "-c", code, adapter, export)[1] - timed(COMMAND, "--version")[1]
    sizes = [f"{extra / 1e6:.0f} MB", f"{largest / 1e6:.0f} MB, the largest tensor in float32"]
    show("Its memory, above start-up", *sizes, f"{extra / largest:.1f} times", extra <= 3 * largest)


def main(kept: Path, scratch: Path) -> None:
    base = Path(hub.download(fine_tunes.MODEL))
    for learning_rate in LEARNING_RATES:
        adapter = kept / f"{learning_rate:g}"
        if not adapter.exists():
            fine_tunes.train(base, adapter, learning_rate)
        shutil.rmtree(scratch / "exports", ignore_errors=True)
        estimates(base, adapter, learning_rate, scratch / "exports")
    for name in ("bfloat16", "4-bit", "model-Q8_0.gguf", "model-Q4_K_M.gguf"):
        cost(base, adapter, scratch / "exports" / name)


if __name__ == "__main__":
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary), Path(temporary))
