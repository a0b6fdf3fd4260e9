"""A real vLLM engine, and what it makes of the probe."""

import contextlib
import json
import uuid

import torch

from examples.cpu_vllm import serving
from tests.support import systems, tiny

VERSION = "0.32.0"


class Engine:
    def __init__(self, server, base):
        self.server, self.base, self.url = server, base, f"http://127.0.0.1:{server.port}"

    def load(self, folder):
        name = uuid.uuid4().hex
        self.server.request("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder))
        return name

    def log_probabilities(self, model):
        reply = self.server.request("/v1/completions", model=model, prompt=tiny.PROBE, max_tokens=1, prompt_logprobs=0)
        positions = json.loads(reply)["choices"][0]["prompt_logprobs"][1:]
        return torch.tensor([at[str(token)]["logprob"] for at, token in zip(positions, tiny.PROBE[1:], strict=True)])

    def adapters(self):
        return {model["id"] for model in json.loads(self.server.request("/v1/models"))["data"] if model["parent"]}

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


@contextlib.contextmanager
def engine(argv, cwd):
    with serving(systems.python_of("vllm"), argv, cwd=cwd, log=cwd / "vllm.log") as server:
        assert json.loads(server.request("/version"))["version"].startswith(VERSION)
        yield Engine(server, argv[2])
