"""The official SGLang on a CPU, and what it makes of the probe."""

import contextlib
import shlex
from pathlib import Path

import torch

from servable_lora.engines.sglang.scripts import cpu_server
from tests.support import systems, tiny, vllm

VERSION = "1.0.1"
ADMIN_KEY = "the-admin-key"
FOR_ANY_ADAPTER = ["--enable-lora", "--max-lora-rank", "16", "--lora-target-modules", "all"]
VARIABLES = cpu_server.VARIABLES | {"PYTHONPATH": str(Path(__file__).parent / "sglang_site")}
NotStartedError = cpu_server.NotStartedError

assert cpu_server.TOKENS == tiny.PROBE


def python_for_a_cpu(folder):
    """For --sglang-python. Its processes have STARTED_BY=`folder` in their environment."""
    variables = shlex.join(f"{name}={value}" for name, value in (systems.RANK_ENVIRONMENT | VARIABLES).items())
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec env {variables} STARTED_BY={folder} {systems.python_of("sglang")} "$@"\n')
    python.chmod(0o755)
    return python


def generated(model, tokens=4):
    """What `Engine.generate` should give for this model."""
    ids = list(vllm.LONG_PROMPT)
    values = []
    with torch.no_grad():
        for _ in range(tokens):
            value, token = model.eval()(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(0)
            ids = [*ids, token.item()]
            values = [*values, value]
    return torch.stack(values)


class Engine(cpu_server.Server):
    key = ADMIN_KEY

    def adapters(self):
        return {m["id"]: m["root"] for m in self.request("/v1/models")["data"] if m.get("parent")}

    def unload_all(self):
        for name in self.adapters():
            self.request("/unload_lora_adapter", lora_name=name)

    def generate(self, name, tokens=4):
        """The likeliest tokens' log-probabilities, and how much was cached. The name None is the base model."""
        greedy = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        request = {"input_ids": vllm.LONG_PROMPT, "return_logprob": True, "lora_path": name}
        found = self.request("/generate", **request, sampling_params=greedy)["meta_info"]
        return torch.tensor([value for value, *_ in found["output_token_logprobs"]]), found["cached_tokens"]

    def state(self):
        """What it lists, and what each of those answers."""
        listed = {**self.adapters(), None: None}
        return {name: vllm.Answer(path, self.generate(name)[0]) for name, path in listed.items()}

    def stops_at(self, name, token):
        """Whether an answer ends when the model is made to emit this token."""
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logit_bias": {str(token): 100}}
        reply = self.request("/v1/chat/completions", model=f"{self.base}:{name}", temperature=0, **request)
        return reply["choices"][0]["finish_reason"] == "stop"


@contextlib.contextmanager
def launcher(folder, python=None):
    """Gives a function from a serve command to a context with the running `Engine`."""

    def serve(argv, cwd=folder):
        _sglang, _serve, _model_path, base, *flags = map(str, argv)
        return Engine(forks, base, flags, cwd).running()

    with (
        (folder / "forks.log").open("w") as log,
        cpu_server.launcher(python or systems.python_of("sglang"), log) as forks,
    ):
        yield serve


def command(base, *flags):
    return ["sglang", "serve", "--model-path", base, *(flags or FOR_ANY_ADAPTER)]
