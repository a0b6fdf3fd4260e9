"""How many broken adapters `verify` catches, beside loading them in vLLM: python -m benchmarks.catches"""

import tempfile
import urllib.error
import warnings
from pathlib import Path
from typing import NamedTuple

import transformers

from benchmarks.measure import show
from tests.differential import samples
from tests.support import vllm, zoo

ARCHITECTURES = ("llama", "qwen3", "gemma3")


class Seen(NamedTuple):
    verdict: str
    loads: bool
    as_trained: bool


def try_samples(architecture: str, folder: Path) -> list[Seen]:
    base, flags, seen = zoo.save(architecture, folder / "base"), samples.flags_for(architecture), []
    with vllm.engine(["vllm", "serve", str(base), *flags], folder) as engine:
        for sample in samples.make(base, folder, samples.kinds_for(architecture, engine=True)):
            verdict = sample.adapter.report(vllm=vllm.VERSION, vllm_args=" ".join(flags)).verdict
            try:
                error = engine.error(engine.load(sample.adapter.path), sample.log_probabilities)
                seen.append(Seen(verdict, loads=True, as_trained=error < samples.TOLERANCE))
            except urllib.error.HTTPError:
                seen.append(Seen(verdict, loads=False, as_trained=False))
    return seen


def main(folder: Path) -> None:
    seen = [each for name in ARCHITECTURES for each in try_samples(name, folder / name)]
    broken, sound = ([each for each in seen if each.as_trained == wanted] for wanted in (False, True))
    ours, theirs = sum(each.verdict == "unservable" for each in broken), sum(not each.loads for each in broken)
    shares = f"{ours / len(broken):.0%} and {theirs / len(broken):.0%}"
    show(f"Of {len(broken)} broken adapters, caught", f"{ours}", f"{theirs} by vLLM", shares, ours == len(broken))
    passed = sum(each.verdict == "servable" for each in sound)
    show(f"Of {len(sound)} sound adapters, passed", f"{passed}", f"{len(sound)} by vLLM", "", passed == len(sound))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # PEFT's, about the samples that are odd on purpose
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
