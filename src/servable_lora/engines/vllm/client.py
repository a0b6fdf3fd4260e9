"""A client for the HTTP routes of a vLLM server."""

import contextlib
import json
import math
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from servable_lora.artifacts.evidence import Output
from servable_lora.engines.http_client import HttpClient
from servable_lora.engines.pacer import Load, Pacer
from servable_lora.engines.requests import answering_as, as_number, chat_request, loaded_for_a_test
from servable_lora.engines.server_client import REPEATABLE_TOKENS, Activity
from servable_lora.engines.vllm.metrics import read_activity
from servable_lora.engines.vllm.served_model import VllmModel
from servable_lora.errors import HttpError, NotRunError, NotVisibleError
from servable_lora.formats.chat_templates import Chat
from servable_lora.storage.deadlines import uninterrupted

_LOAD = "/v1/load_lora_adapter"
_UNLOAD = "/v1/unload_lora_adapter"
_UNLOAD_SECONDS = 10
_METRICS_SECONDS = 10
_COMPUTING_ROUTES = ("/v1/completions", "/v1/chat/completions", "/classify", "/v1/embeddings")
_as_vllm = partial(answering_as, "vLLM")
_POOLING_ROUTES: dict[Output, tuple[str, str]] = {
    "classify": ("/classify", "probs"),
    "embed": ("/v1/embeddings", "embedding"),
}


class VllmClient:
    adapter = loaded_for_a_test

    def __init__(self, url: str, key: str | None, seconds_left: Callable[[], float], *, is_shared: bool) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._seconds_left = seconds_left
        self._http = HttpClient(self._url, key, "VLLM_API_KEY")
        self.is_shared = is_shared
        self._reads_prompts = not is_shared
        self.left_loaded = False
        self.pacer = Pacer(self._read_load if is_shared else None)

    def request(self, route: str, timeout: float = math.inf, **body: Any) -> bytes:
        def send() -> bytes:
            return self._http.request(route, min(timeout, self._seconds_left()), body)

        if route in _COMPUTING_ROUTES:
            return self.pacer.send(send)
        return send()

    def _read_load(self) -> Load | None:
        activity = self.activity()
        return Load(activity.in_flight, activity.finished) if activity else None

    def is_healthy(self) -> bool:
        with contextlib.suppress(NotRunError, HttpError):
            self._http.request("/health", 5, {})
            return True
        return False

    def version(self) -> str:
        with _as_vllm():
            reply = json.loads(self.request("/version", 30))
            return self._http.without_key(str(reply["version"]))[:100]

    def shown_flags(self) -> None:
        """vLLM does not show its flags."""

    def base_model(self) -> tuple[str, str]:
        with _as_vllm():
            models = json.loads(self.request("/v1/models"))["data"]
            base = next(model for model in models if not model.get("parent"))
            name = str(base["id"])
            source = str(base.get("root") or name)
            return name, self._http.without_key(source)

    def tokenize(self, model: str, text: str) -> list[int]:
        with _as_vllm():
            reply = self.request("/tokenize", model=model, prompt=text)
            return [int(token) for token in json.loads(reply)["tokens"]]

    def chat_prompt(self, model: str, chat: Chat) -> list[int]:
        request = chat_request(model, chat)
        with _as_vllm():
            with contextlib.suppress(HttpError):  # the prompt may be too long, or the server may have no tool parser
                reply = self.request("/v1/chat/completions", **request, max_tokens=1, return_token_ids=True)
                return [int(token) for token in json.loads(reply)["prompt_token_ids"]]

            reply = self.request("/tokenize", **request)
            return [int(token) for token in json.loads(reply)["tokens"]]

    def stops_at(self, model: str, token: str) -> bool:
        with _as_vllm():
            reply = self.request("/tokenize", model=model, prompt=token, add_special_tokens=False)
            ids = json.loads(reply)["tokens"]
            answer = self._complete(
                model=model,
                prompt="Hi",
                allowed_token_ids=ids[-1:],
                max_tokens=2,
                temperature=0,
                cache_salt=uuid.uuid4().hex,
            )
            return len(ids) == 1 and answer["finish_reason"] == "stop"

    def served_model(self, name: str, base_name: str) -> VllmModel:
        return VllmModel(self, name, base_name)

    def adapters(self) -> dict[str, str]:
        with _as_vllm():
            models = json.loads(self.request("/v1/models"))["data"]
            return {str(model["id"]): str(model.get("root") or "") for model in models if model.get("parent")}

    def activity(self) -> Activity | None:
        """Metrics are only a help, so a reply that is missing, cut off, too large or slow counts as none."""
        seconds = min(_METRICS_SECONDS, self._seconds_left())
        with contextlib.suppress(HttpError, NotRunError), _as_vllm():
            return read_activity(self._http.request("/metrics", seconds, {}).decode(errors="replace"))
        return None

    def may_have_run_adapters(self, seconds: float) -> bool:
        if not self.is_shared:
            return False
        activity = self.activity()
        if activity is None:
            return True

        since = max(activity.batches.values(), default=0.0) - seconds
        return any(names and last_seen > since for names, last_seen in activity.batches.items())

    def unload_request(self, name: str) -> tuple[str, dict[str, str]]:
        return self._url + _UNLOAD, {"lora_name": name}

    def unload(self, name: str) -> bool:
        try:
            self._http.request(_UNLOAD, _UNLOAD_SECONDS, {"lora_name": name})  # even after the deadline
        except HttpError as error:
            if error.status != 404:
                raise
            return False
        return True

    def check_loading(self) -> None:
        """The route answers a GET with 405 if it exists."""
        try:
            self.request(_LOAD)
        except HttpError as error:
            if error.status == 404:
                raise _loading_is_off() from None

    def load(self, name: str, path: str, *, fused_experts: bool, replace: bool = False) -> None:
        """Load an adapter. An interrupt waits for the answer, so that a request to undo the load cannot overtake it."""
        body: dict[str, object] = {"lora_name": name, "lora_path": path}
        if fused_experts:
            body["is_3d_lora_weight"] = True
        if replace:
            body["load_inplace"] = True

        try:
            uninterrupted(lambda: self._http.request(_LOAD, self._seconds_left(), body))
        except HttpError as error:
            if error.status == 404 and error.from_api and name in str(error):
                raise NotVisibleError(
                    "The server cannot see the adapter's folder.",
                    "vLLM opens the path itself: run the test on its machine, or mount the folder there at that path.",
                ) from None
            if error.status in (404, 405):
                raise _loading_is_off() from None
            if error.status == 400 and "add_lora method failed" in str(error):  # as 0.11 and 0.13 reject an adapter
                raise HttpError(500, str(error), from_api=error.from_api) from None
            raise

    def log_probabilities(self, model: str, token_ids: Sequence[int], *, with_head_lora: bool = False) -> list[float]:
        """Return the log-probability of each token after the first.

        One request with `prompt_logprobs` is quicker than a request for each token, but it cannot always be used. It
        crashes a CPU server if another request is in the same batch. On a GPU, it applies LoRA on lm_head to only one
        position, and from 0.35 vLLM refuses it for such an adapter.
        """
        at_once = self._reads_prompts and not with_head_lora
        try:
            with _as_vllm():
                return self._log_probabilities(model, token_ids, at_once=at_once)
        except HttpError as error:
            if "Out of range float" in str(error):  # vLLM's JSON encoder has met NaN
                return [math.nan] * (len(token_ids) - 1)
            raise

    def _log_probabilities(self, model: str, token_ids: Sequence[int], *, at_once: bool) -> list[float]:
        common = {"model": model, "max_tokens": 1, "temperature": 0, "cache_salt": uuid.uuid4().hex}
        if at_once:
            try:
                answer = self._complete(prompt=token_ids, prompt_logprobs=0, **common)
                positions = zip(answer["prompt_logprobs"][1:], token_ids[1:], strict=True)
                return [as_number(logprobs[str(token_id)]["logprob"]) for logprobs, token_id in positions]
            except HttpError as error:
                if "prompt_logprob" not in str(error):
                    raise
                self._reads_prompts = False

        # Make the server generate each token from the tokens before it.
        steps = []
        for end in range(1, len(token_ids)):
            forced = {"prompt": token_ids[:end], "allowed_token_ids": [token_ids[end]], "logprobs": 0}
            steps.append(partial(self._complete, **forced, **common))
        answers = self.pacer.send_all(steps, one_at_a_time=len(token_ids) <= REPEATABLE_TOKENS)
        return [as_number(answer["logprobs"]["token_logprobs"][0]) for answer in answers]

    def pooled(
        self, model: str, task: Output, texts: Sequence[Sequence[int]], *, activation: bool | None = False
    ) -> list[list[float]]:
        route, field = _POOLING_ROUTES[task]
        options = {}
        if activation is not None:
            options["use_activation"] = activation

        try:
            with _as_vllm():
                outputs = []
                for text in texts:
                    reply = self.request(route, model=model, input=text, **options)
                    values = json.loads(reply)["data"][0][field]
                    outputs.append([as_number(value) for value in values])
                return outputs
        except HttpError as error:
            if "Out of range float" in str(error):
                return [[math.nan]] * len(texts)
            if error.status in (404, 501):
                raise NotRunError(
                    f"The server has no {route} route.", "Start it with the command that `servable-lora verify` prints."
                ) from None
            raise

    def _complete(self, **body: Any) -> Any:
        return json.loads(self.request("/v1/completions", **body))["choices"][0]


def _loading_is_off() -> NotRunError:
    return NotRunError(
        "The server's routes for loading adapters are switched off.",
        "Start it with `servable-lora serve --for-deploy`, or with --enable-lora and "
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. With data parallelism, vLLM also needs --api-server-count 1 for that.",
    )
