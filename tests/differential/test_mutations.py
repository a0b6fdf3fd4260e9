"""No false pass among random changes to a sound set-up, as a real vLLM shows. docs/benchmarks.md has the figures."""

import contextlib
import copy
import shlex
import shutil
import urllib.error
from collections import Counter
from random import Random

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict

from servable_lora import ServableLoRA
from servable_lora.formats.chat_templates import CONVERSATIONS
from tests.differential import mutations, samples
from tests.support import tiny, vllm
from tests.support.adapters import Folder

pytestmark = pytest.mark.slow

SERVER = {"vllm": f"{vllm.VERSION}+cpu", "vllm_args": "--enable-lora"}


class SetUp:
    def __init__(self, base, engine, folder):
        self.base = base
        self.engine = engine
        self.network = tiny.load(base)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        model = tiny.lora_model(base)
        tiny.trainer(model, folder, [ServableLoRA()], self.tokenizer).train()
        self.adapter = Folder(folder / "checkpoint-4")
        self.trained = tiny.log_probabilities(model)
        self.effect = (self.trained - tiny.log_probabilities(self.network)).norm()
        self.restarts = 0

    def is_close(self, served, want):
        return bool((served - want).norm() < samples.TOLERANCE * self.effect)

    def in_peft(self, adapter):
        """Without a manifest, files that PEFT loads whole are simply another adapter."""
        with contextlib.suppress(Exception):
            model = PeftModel.from_pretrained(copy.deepcopy(self.network), adapter.path)
            if get_peft_model_state_dict(model).keys() == adapter.tensors.keys():
                return [tiny.log_probabilities(model)]
        return []

    def serves_adapter(self, adapter, has_manifest):
        try:
            served = self.engine.log_probabilities(self.engine.load(adapter.path))
        except urllib.error.HTTPError:
            return False
        return self.is_close(served, self.trained) or (
            not has_manifest and any(self.is_close(served, want) for want in self.in_peft(adapter))
        )

    def serves_after_a_restart(self, argv, folder):
        self.restarts += 1
        name = argv[-1].partition("=")[0]
        chats = [CONVERSATIONS[n]["messages"] for n in ("two turns", "a system turn")]
        want = [self.tokenizer.apply_chat_template(c, add_generation_prompt=True, return_dict=False) for c in chats]
        with contextlib.suppress(RuntimeError, urllib.error.HTTPError), vllm.engine(list(argv), folder) as engine:
            same_prompts = [engine.prompt(name, messages) for messages in chats] == want
            return (
                same_prompts
                and engine.stops_at(name, 2)
                and self.is_close(engine.log_probabilities(name), self.trained)
            )
        return False


def run(setup, folder, counts, restarts):
    """The count of each verdict by kind, and the false passes. A server is restarted only for a pass."""
    verdicts = Counter()
    wrong = []
    asked = {}
    flags = Random(0).sample(mutations.FLAGS, counts["flag"])
    for kind, number in ((kind, number) for kind, count in counts.items() for number in range(count)):
        random = Random(f"{kind} {number}")
        place = folder / f"{kind}-{number}"
        torch.manual_seed(number)
        if kind in ("tensor", "config"):
            adapter = setup.adapter.copy(place)
            has_manifest = number % 5 == 0  # its hashes catch any change
            if not has_manifest:
                (place / "servable_manifest.json").unlink()
            change = (mutations.a_tensor if kind == "tensor" else mutations.a_config_field)(random, adapter)
            verdict = adapter.report(**SERVER).verdict
            is_served = setup.serves_adapter(adapter, has_manifest)
        else:
            shutil.copytree(setup.base, place)
            change = mutations.a_base_file(random, place) if kind == "base" else flags[number]
            server = {"base": place} if kind == "base" else {"vllm_args": f"--enable-lora {change}"}
            report = setup.adapter.report(**SERVER | server)
            if report.serve and change not in asked and setup.restarts < restarts:
                asked[change] = setup.serves_after_a_restart(report.serve.argv, place)
            verdict = report.verdict
            is_served = asked.get(change)
        verdicts[kind, verdict, is_served] += 1
        wrong += [f"{kind} {number}: {change}"] * (verdict == "servable" and is_served is False)
    return verdicts, wrong


@pytest.mark.sweep
def test_a_sample(base, engine, tmp_path):
    setup = SetUp(base, engine, tmp_path / "run")
    verdicts, wrong = run(setup, tmp_path, {"tensor": 25, "config": 25, "base": 8, "flag": 4}, restarts=1)
    assert wrong == []
    assert min(verdicts["config", "servable", True], verdicts["tensor", "unservable", False]) > 0


@pytest.mark.sweep
def test_500_mutations(base, engine, tmp_path):
    setup = SetUp(base, engine, tmp_path / "run")
    flags = len(mutations.FLAGS)
    verdicts, wrong = run(
        setup, tmp_path, {"tensor": 220 - flags // 2, "config": 200 - flags // 2, "base": 80, "flag": flags}, 40
    )
    print(f"{setup.restarts} restarts", *(f"{shlex.join(map(str, k))}: {n}" for k, n in verdicts.items()), sep="\n")
    assert wrong == []
    assert verdicts.total() == 500
    assert not [key for key in verdicts if key[1:] == ("servable", None)], "a pass was not put to vLLM"
