"""How many broken set-ups `verify` catches, beside a plain load in each engine: python -m benchmarks.catches"""

import json
import shutil
import tempfile
import urllib.error
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.measure import show
from servable_lora import ServableLoRA, verify
from tests.differential import samples, test_kernels
from tests.differential.test_sglang import after_listing
from tests.support import forward, sglang, tiny, vllm, zoo
from tests.support.adapters import as_if_trained

CHAT = [{"role": "user", "content": "Hi"}]
NARROW = ("--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "qkv_proj", "o_proj")
TEMPLATES = [
    "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n{% endfor %}",
    f"Be brief. {tiny.CHAT_TEMPLATE}",
]


class Case(NamedTuple):
    adapter: Path
    log_probabilities: torch.Tensor
    prompt: list[int] | None = None


class Server(NamedTuple):
    kind: str
    base: Path
    cases: list[Case]
    flags: tuple[str, ...] | None = None
    """By default, the engine's usual ones."""


class Seen(NamedTuple):
    verdict: str
    has_error: bool
    as_trained: bool


def trained(base: Path, folder: Path, template: str | None = None, **lora: Any) -> Case:
    model = as_if_trained(tiny.lora_model(base, **lora))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = template or tokenizer.chat_template
    trainer = tiny.trainer(model, folder, [ServableLoRA()], tokenizer, max_steps=1, save_strategy="no")
    trainer.train()
    trainer.save_model()
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return Case(folder, tiny.log_probabilities(model), prompt)


def generated(engine: str, folder: Path) -> Iterator[Server]:
    for name in ["llama", "qwen3", *["gemma3"] * (engine == "vllm"), "qwen3_moe"]:
        kinds = samples.MIXTURE | samples.ROUTER if name in zoo.MIXTURES else samples.kinds_for(name, engine=True)
        base = zoo.save(name, folder / name / "base")
        made = samples.make(base, folder / name, after_listing(kinds) if engine == "sglang" else kinds)
        cases = [Case(each.adapter.path, each.log_probabilities) for each in made]
        flags = tuple(samples.flags_for(name)) if engine == "vllm" else None
        yield Server("Experts" if name in zoo.MIXTURES else "The adapter's files", base, cases, flags)

    base = tiny.save_base(folder / "base")
    plain = trained(base, folder / "plain")
    yield Server("The prompt", base, [plain, *(trained(base, folder / str(n), t) for n, t in enumerate(TEMPLATES))])
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    others = [trained(base, folder / f"rank {r}", r=r, target_modules=attention) for r in (8, 16)]
    yield Server("The server's flags", base, [plain, *others], NARROW)

    merged, rope, copy = (shutil.copytree(base, folder / name) for name in ("merged", "rope", "copy"))
    as_if_trained(tiny.lora_model(base)).merge_and_unload().save_pretrained(merged)
    tiny.save_base(rope, rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4})
    yield from (Server("The base model", each, [plain]) for each in (merged, rope, copy))


def on_server(engine: str, server: Server, start: Any) -> Iterator[Seen]:
    flags = server.flags or {"vllm": ["--enable-lora"], "sglang": sglang.FOR_ANY_ADAPTER}[engine]
    command = sglang.command(server.base, *flags) if engine == "sglang" else ["vllm", "serve", str(server.base), *flags]
    options = {engine: {"vllm": vllm, "sglang": sglang}[engine].VERSION, f"{engine}_args": " ".join(flags)}
    untrained = tiny.log_probabilities(zoo.load(server.base))
    with start(command, server.base.parent) as running:
        for case in server.cases:
            verdict = verify(case.adapter, base=str(server.base), **options).verdict
            try:
                got = (
                    running.outcome(case.adapter)
                    if engine == "sglang"
                    else running.log_probabilities(running.load(case.adapter))
                )
            except urllib.error.HTTPError:
                got = "rejected"
            prompt = (
                case.prompt and json.loads(running.text_of("/tokenize", model=running.base, messages=CHAT))["tokens"]
            )
            matches = not isinstance(got, str) and _matches(got, case, untrained, 0.01) and prompt == case.prompt
            if matches and verdict != "servable":
                print(f"A false alarm on {engine}: {case.adapter.parent.name}, {case.adapter.name}")
            yield Seen(verdict, isinstance(got, str), matches)


def in_kernels(server: Server) -> Iterator[Seen]:
    """The CPU engine runs no experts, so those go through the official wheel's GPU kernels."""
    job = forward.job("qwen3_moe", server.base, [case.adapter for case in server.cases])
    (_, *replies) = forward.run([job], server.base.parent)[0]
    untrained = tiny.log_probabilities(zoo.load(server.base))
    for case, reply in zip(server.cases, replies, strict=True):
        verdict = verify(case.adapter, vllm=test_kernels.VERSION, vllm_args=test_kernels.SERVER).verdict
        got = reply.get("log_probabilities")
        yield Seen(verdict, got is None, got is not None and _matches(torch.tensor(got), case, untrained, 0.1))


def _matches(got: torch.Tensor, case: Case, untrained: torch.Tensor, tolerance: float) -> bool:
    return bool((got - case.log_probabilities).norm() < tolerance * (case.log_probabilities - untrained).norm())


def main(folder: Path) -> None:
    with sglang.launcher(folder) as start_sglang:
        for engine, start in {"sglang": start_sglang, "vllm": vllm.engine}.items():
            seen = defaultdict(list)
            for server in generated(engine, folder / engine):
                is_kernels = (engine, server.kind) == ("vllm", "Experts")
                seen[server.kind] += in_kernels(server) if is_kernels else on_server(engine, server, start)
            for kind, cases in seen.items():
                broken, sound = ([each for each in cases if each.as_trained == wanted] for wanted in (False, True))
                caught, passed = (
                    sum(e.verdict == v for e in s) for v, s in [("unservable", broken), ("servable", sound)]
                )
                errors = sum(each.has_error for each in broken)
                is_met = all(e.verdict != "servable" for e in broken)
                ours = f"{caught} caught, {passed} of {len(sound)} correct ones passed"
                show(f"{engine}: {kind}", f"{len(broken)} broken", f"{errors} gave an error", ours, is_met)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # PEFT's, about the samples that are odd on purpose
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
