"""A real vLLM engine, and what it makes of the probe."""

import contextlib
import json
import shlex
import uuid
from dataclasses import dataclass

import torch
from click.testing import CliRunner

from examples.cpu_vllm import serving
from servable_lora.cli import app
from tests.support import systems, tiny

VERSION = "0.32.0"
FORKED = {
    "PYTHONPATH": str(systems.ROOT / "tests/support/vllm_site"),
    "OMP_NUM_THREADS": "1",  # which makes a fork safe
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every engine would bind its worker to the same core
}
LONG_PROMPT = list(range(10, 160))
FORCED = 50


def generated(model, tokens=4):
    """What `Engine.generate` should give for this model."""
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([LONG_PROMPT + [FORCED] * (tokens - 1)])).logits[0, -tokens:]
    return logits.log_softmax(-1)[:, FORCED]


@dataclass
class Answer:
    path: str | None
    values: torch.Tensor

    def __eq__(self, other):
        return self.path == other.path and is_close(self.values, other.values)


def is_close(one, other):
    return torch.allclose(one, other, rtol=0, atol=1e-3)


class Engine:
    def __init__(self, server, base):
        self.server = server
        self.base = base
        self.url = f"http://127.0.0.1:{server.port}"

    def text_of(self, route, **body):
        return self.server.request(route, **body)

    def load(self, folder, name=None):
        name = name or uuid.uuid4().hex
        self.server.request("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder))
        return name

    def log_probabilities(self, model):
        reply = self.server.request("/v1/completions", model=model, prompt=tiny.PROBE, max_tokens=1, prompt_logprobs=0)
        positions = json.loads(reply)["choices"][0]["prompt_logprobs"][1:]
        return torch.tensor([at[str(token)]["logprob"] for at, token in zip(positions, tiny.PROBE[1:], strict=True)])

    def adapters(self):
        """Each one's name and path."""
        return {m["id"]: m["root"] for m in json.loads(self.server.request("/v1/models"))["data"] if m["parent"]}

    def unload_all(self):
        for name in self.adapters():
            self.server.request("/v1/unload_lora_adapter", lora_name=name)

    def generate(self, model, tokens=4, **options):
        """Forced tokens' log-probabilities after a prompt that fills a block of the cache, and how much was cached."""
        request = {"prompt": LONG_PROMPT, "max_tokens": tokens, "allowed_token_ids": [FORCED], "logprobs": 0}
        reply = json.loads(self.server.request("/v1/completions", model=model, temperature=0, **request, **options))
        cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"]), cached

    def state(self):
        """What it lists, and what each of those answers."""
        listed = {**self.adapters(), self.base: None}
        return {name: Answer(path, self.generate(name)[0]) for name, path in listed.items()}

    def prompt(self, model, messages):
        return json.loads(self.server.request("/tokenize", model=model, messages=messages))["tokens"]

    def stops_at(self, model, token):
        """Whether an answer ends when the model is made to emit this token."""
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logit_bias": {str(token): 100}}
        reply = json.loads(self.server.request("/v1/chat/completions", model=model, temperature=0, **request))
        return reply["choices"][0]["finish_reason"] == "stop"

    def error(self, model, trained):
        """How far the served model is from the trained one, as a share of the adapter's whole effect."""
        effect = (trained - self.log_probabilities(self.base)).norm()
        assert effect > 0.05, "the adapter is too weak to show anything"
        return ((self.log_probabilities(model) - trained).norm() / effect).item()


def engine_command(argv):
    """The engine's own command. For a checkpoint, the printed one is `servable-lora serve`, which runs this."""
    if argv[0] != "servable-lora":
        return list(argv)
    return shlex.split(CliRunner().invoke(app, ["serve", "--print", *argv[2:]], catch_exceptions=False).stdout)


@contextlib.contextmanager
def engine(argv, cwd, **variables):
    variables = FORKED | variables
    with serving(systems.python_of("vllm"), argv, cwd=cwd, log=cwd / "vllm.log", **variables) as server:
        assert json.loads(server.request("/version"))["version"].startswith(VERSION)
        yield Engine(server, argv[2])
