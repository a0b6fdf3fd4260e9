"""A vLLM server's HTTP routes."""

import contextlib
import json
import math
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from servable_lora.artifacts.evidence import Output
from servable_lora.engines.http_client import HttpClient
from servable_lora.engines.protocol import REPEATABLE_TOKENS, Activity
from servable_lora.engines.requests import answering_as, as_number, chat_request, loaded_for_a_test
from servable_lora.engines.vllm.metrics import read_activity
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, NotVisibleError
from servable_lora.formats.chat_templates import Chat
from servable_lora.storage.deadlines import in_parallel, uninterrupted

_UNLOAD, _UNLOAD_SECONDS = "/v1/unload_lora_adapter", 10
_AT_ONCE = 8
_as_vllm = partial(answering_as, "vLLM")
_POOLING_ROUTES: dict[Output, tuple[str, str]] = {
    "classify": ("/classify", "probs"),
    "embed": ("/v1/embeddings", "embedding"),
}


class VllmServer:
    adapter = loaded_for_a_test

    def __init__(self, url: str, key: str | None, seconds_left: Callable[[], float], *, is_shared: bool) -> None:
        self._url, self._seconds_left = url.rstrip("/").removesuffix("/v1"), seconds_left
        self._http = HttpClient(self._url, key)
        self.is_shared, self._reads_prompts = is_shared, not is_shared
        self.left_loaded = False

    def request(self, route: str, timeout: float = math.inf, **body: Any) -> bytes:
        return self._http.request(route, min(timeout, self._seconds_left()), body)

    def is_healthy(self) -> bool:
        with contextlib.suppress(NotRunError, HttpError):
            self._http.request("/health", 5, {})
            return True
        return False

    def version(self) -> str:
        with _as_vllm():
            return self._http.without_key(str(json.loads(self.request("/version", 30))["version"]))[:100]

    def base_model(self) -> tuple[str, str]:
        with _as_vllm():
            model = next(each for each in json.loads(self.request("/v1/models"))["data"] if not each.get("parent"))
            return str(model["id"]), self._http.without_key(str(model.get("root") or model["id"]))

    def tokenize(self, model: str, text: str) -> list[int]:
        with _as_vllm():
            return [int(token) for token in json.loads(self.request("/tokenize", model=model, prompt=text))["tokens"]]

    def chat_prompt(self, model: str, chat: Chat) -> list[int]:
        request = chat_request(model, chat)
        with _as_vllm():
            with contextlib.suppress(HttpError):  # the prompt may be too long, or the server may have no tool parser
                reply = self.request("/v1/chat/completions", **request, max_tokens=1, return_token_ids=True)
                return [int(token) for token in json.loads(reply)["prompt_token_ids"]]
            return [int(token) for token in json.loads(self.request("/tokenize", **request))["tokens"]]

    def stops_at(self, model: str, token: str) -> bool:
        with _as_vllm():
            ids = json.loads(self.request("/tokenize", model=model, prompt=token, add_special_tokens=False))["tokens"]
            answer = self._complete(model=model, prompt="Hi", allowed_token_ids=ids[-1:], max_tokens=2, temperature=0)
            return len(ids) == 1 and answer["finish_reason"] == "stop"

    def adapters(self) -> dict[str, str]:
        with _as_vllm():
            models = json.loads(self.request("/v1/models"))["data"]
            return {str(each["id"]): str(each.get("root") or "") for each in models if each.get("parent")}

    def activity(self) -> Activity | None:
        with contextlib.suppress(HttpError, KeyRefusedError), _as_vllm():
            return read_activity(self.request("/metrics").decode(errors="replace"))
        return None

    def may_have_run_adapters(self, seconds: float) -> bool:
        if not self.is_shared or (activity := self.activity()) is None:
            return self.is_shared
        since = max(activity.batches.values(), default=0.0) - seconds
        return any(names and last > since for names, last in activity.batches.items())

    def unload_request(self, name: str) -> tuple[str, dict[str, str]]:
        return self._url + _UNLOAD, {"lora_name": name}

    def unload(self, name: str) -> bool:
        try:
            self._http.request(_UNLOAD, _UNLOAD_SECONDS, {"lora_name": name})  # even out of time
        except HttpError as error:
            if error.status != 404:
                raise
            return False
        return True

    def load(self, name: str, path: str, *, fused_experts: bool, replace: bool = False) -> None:
        """An interrupt waits for the answer, so that no request that undoes the load can overtake it."""
        options = {key: True for key, on in [("is_3d_lora_weight", fused_experts), ("load_inplace", replace)] if on}
        body = {"lora_name": name, "lora_path": path, **options}
        try:
            uninterrupted(lambda: self._http.request("/v1/load_lora_adapter", self._seconds_left(), body))
        except HttpError as error:
            if error.status == 404 and name in str(error):
                raise NotVisibleError(
                    "The server cannot see the adapter's folder.",
                    "vLLM opens the path itself: run the test on its machine, or mount the folder there at that path.",
                ) from None
            if error.status in (404, 405):
                raise NotRunError(
                    "The server's routes for loading adapters are switched off.",
                    "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. With data parallelism, vLLM "
                    "also needs --api-server-count 1 for that.",
                ) from None
            if error.status == 400 and "add_lora method failed" in str(error):  # as 0.11 and 0.13 reject an adapter
                raise HttpError(500, str(error), from_api=error.from_api) from None
            raise

    def log_probabilities(self, model: str, token_ids: Sequence[int], *, with_head_lora: bool = False) -> list[float]:
        """`prompt_logprobs` is quicker, but it ends a CPU server if another request is in the same batch.

        On a GPU, it applies LoRA on lm_head to only one position. From 0.35 it is refused then.
        """
        try:
            with _as_vllm():
                return self._log_probabilities(model, token_ids, at_once=self._reads_prompts and not with_head_lora)
        except HttpError as error:
            if "Out of range float" in str(error):  # vLLM's JSON encoder has met NaN
                return [math.nan] * (len(token_ids) - 1)
            raise

    def _log_probabilities(self, model: str, token_ids: Sequence[int], *, at_once: bool) -> list[float]:
        common = {"model": model, "max_tokens": 1, "temperature": 0, "cache_salt": uuid.uuid4().hex}
        if at_once:
            try:
                positions = self._complete(prompt=token_ids, prompt_logprobs=0, **common)["prompt_logprobs"][1:]
                return [as_number(at[str(id_)]["logprob"]) for at, id_ in zip(positions, token_ids[1:], strict=True)]
            except HttpError as error:
                if "prompt_logprob" not in str(error):
                    raise
                self._reads_prompts = False
        steps = [  # it is made to generate each token
            partial(self._complete, prompt=token_ids[:n], allowed_token_ids=[token_ids[n]], logprobs=0, **common)
            for n in range(1, len(token_ids))
        ]
        answers = in_parallel(steps, 1 if len(token_ids) <= REPEATABLE_TOKENS else _AT_ONCE, grace=_UNLOAD_SECONDS)
        return [as_number(answer["logprobs"]["token_logprobs"][0]) for answer in answers]

    def pooled(
        self, model: str, task: Output, texts: Sequence[Sequence[int]], *, activation: bool | None = False
    ) -> list[list[float]]:
        route, field = _POOLING_ROUTES[task]
        options: dict[str, Any] = {} if activation is None else {"use_activation": activation}
        try:
            with _as_vllm():
                replies = (self.request(route, model=model, input=text, **options) for text in texts)
                return [list(map(as_number, json.loads(reply)["data"][0][field])) for reply in replies]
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
