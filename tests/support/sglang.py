"""The official SGLang on a CPU, and what it makes of the probe."""

import contextlib
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import torch

from examples.cpu_vllm import free_port
from tests.support import systems, tiny, vllm

VERSION = "1.0.1"
ADMIN_KEY = "the-admin-key"
FOR_ANY_ADAPTER = ["--enable-lora", "--max-lora-rank", "16", "--lora-target-modules", "all"]
SITE = Path(__file__).parent / "sglang_site"
VARIABLES = {
    "PYTHONPATH": str(SITE),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "TRITON_INTERPRET": "1",
}
CPU_FLAGS = """
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --lora-backend torch_native
    --max-total-tokens 16384 --disable-overlap-schedule --disable-decode-cuda-graph --disable-prefill-cuda-graph
    --skip-server-warmup --sleep-on-idle --host 127.0.0.1
""".split()  # noqa: SIM905


def generated(model, tokens=4):
    """What `Engine.generate` should give for this model."""
    ids, values = list(vllm.LONG_PROMPT), []
    with torch.no_grad():
        for _ in range(tokens):
            value, token = model.eval()(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(0)
            ids, values = [*ids, token.item()], [*values, value]
    return torch.stack(values)


class NotStartedError(Exception):
    pass


class Engine:
    """It can be started again, since a bad adapter ends it."""

    def __init__(self, fork, argv, cwd):
        self._fork, self._cwd, self._pid = fork, cwd, None
        _sglang, _serve, _model_path, self.base, *self._flags = argv
        self._flags += ["--disable-multimodal"] * ("vision_config" in Path(cwd, self.base, "config.json").read_text())
        self.log = cwd / f"sglang-{uuid.uuid4().hex[:8]}.log"

    def start(self):
        self.stop()
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        flags = ["--model-path", self.base, *CPU_FLAGS, "--admin-api-key", ADMIN_KEY, *self._flags, "--port", str(port)]
        store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._cwd}/store-{uuid.uuid4().hex}"}
        self._pid = self._fork(flags=flags, log=str(self.log), cwd=str(self._cwd), variables=store)
        systems.eventually(lambda: self.is_healthy() or not Path(f"/proc/{self._pid}").exists(), 300)
        if not self.is_healthy():
            raise NotStartedError(self.log.read_text()[-9000:])

    def stop(self):
        if pid := self._pid:
            self._pid = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def request(self, route, seconds=120, **body):
        return json.loads(self.text_of(route, seconds, **body) or "null")

    def text_of(self, route, seconds=120, **body):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode() if body else None, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=seconds) as reply:
            return reply.read().decode()

    def is_healthy(self):
        with contextlib.suppress(OSError):
            return self.request("/health", 5) is None
        return False

    def load(self, folder, name=None):
        name = name or uuid.uuid4().hex
        self.request("/load_lora_adapter", lora_name=name, lora_path=str(folder))
        return name

    def adapters(self):
        return {m["id"]: m["root"] for m in self.request("/v1/models")["data"] if m.get("parent")}

    def unload_all(self):
        for name in self.adapters():
            self.request("/unload_lora_adapter", lora_name=name)

    def log_probabilities(self, name=None):
        request = {"input_ids": tiny.PROBE, "return_logprob": True, "logprob_start_len": 0, "lora_path": name}
        reply = self.request("/generate", **request, sampling_params={"max_new_tokens": 1})
        values = [value for value, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
        return torch.tensor([torch.nan if value is None else value for value in values])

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

    def outcome(self, folder):
        """The adapter's log-probabilities, or else `rejected` or `crashes`. The server runs afterwards either way."""
        try:
            name = self.load(folder)
        except urllib.error.HTTPError:
            return "rejected"
        try:
            values = self.log_probabilities(name)
            self.request("/unload_lora_adapter", lora_name=name)
        except OSError:
            self.last_words = self.log.read_text()
            self.start()
            return "crashes"
        if not values.isfinite().all():  # which can stay in the cache
            self.start()
        return values


@contextlib.contextmanager
def launcher(folder, python=None):
    """Gives a function from a serve command to a context with the running `Engine`."""
    reading, writing = os.pipe()
    with (folder / "forks.log").open("w") as log, os.fdopen(reading) as replies:
        process = subprocess.Popen(
            [python or systems.python_of("sglang"), SITE / "forks.py", str(writing)],
            env=os.environ | systems.RANK_ENVIRONMENT | VARIABLES,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[writing],
            text=True,
        )
        os.close(writing)

        def fork(**request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return int(replies.readline())

        @contextlib.contextmanager
        def serve(argv, cwd=folder):
            engine = Engine(fork, [str(word) for word in argv], cwd)
            try:
                engine.start()
                yield engine
            finally:
                engine.stop()

        try:
            yield serve
        finally:
            process.kill()
            process.communicate()


def command(base, *flags):
    return ["sglang", "serve", "--model-path", base, *(flags or FOR_ANY_ADAPTER)]
