"""A client for the HTTP routes of an SGLang server."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import cached_property, partial
from typing import Any

from servable_lora.artifacts.evidence import Output
from servable_lora.engines.http_client import HttpClient
from servable_lora.engines.pacer import Load, Pacer
from servable_lora.engines.requests import answering_as, as_number, chat_request, loaded_for_a_test
from servable_lora.engines.server_client import TEMPORARY_PREFIX
from servable_lora.engines.sglang.served_model import SglangModel
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, NotVisibleError
from servable_lora.formats.chat_templates import Chat
from servable_lora.storage.deadlines import in_background, uninterrupted

_UNLOAD = "/unload_lora_adapter"
_UNLOAD_SECONDS = 10
_COMPUTING_ROUTES = ("/generate", "/v1/chat/completions")
_WAITING_LOADS = 3
_ATTEMPTS = 10
_SHOWN = """
    enable_lora max_lora_rank lora_target_modules lora_backend dtype quantization load_format model_impl revision
    tokenizer_path chat_template default_chat_template_kwargs json_model_override_args disable_shared_experts_fusion
    dp_size tokenizer_worker_num context_length
"""
_as_sglang = partial(answering_as, "SGLang")


class SglangClient:
    adapter = loaded_for_a_test

    def __init__(self, url: str, key: str | None, seconds_left: Callable[[], float], *, is_shared: bool) -> None:
        admin_key = key
        if is_shared:
            admin_key = os.environ.get("SGLANG_ADMIN_API_KEY") or key

        self._url = url.rstrip("/").removesuffix("/v1")
        self._seconds_left = seconds_left
        self._http = HttpClient(self._url, key, "SGLANG_API_KEY")
        self._admin = HttpClient(self._url, admin_key, "SGLANG_ADMIN_API_KEY")
        self.is_shared = is_shared
        self.left_loaded = False
        self.pacer = Pacer(self._read_load if is_shared else None)

    def request(self, route: str, timeout: float = math.inf, **body: Any) -> Any:
        def send() -> bytes:
            return self._http.request(route, min(timeout, self._seconds_left()), body)

        reply = self.pacer.send(send) if route in _COMPUTING_ROUTES else send()
        with _as_sglang():
            return json.loads(reply)

    def _read_load(self) -> Load | None:
        with contextlib.suppress(HttpError, NotRunError), _as_sglang():
            ranks = self.request("/v1/loads?include=core", 10)["loads"]
            in_flight = sum(int(rank["num_running_reqs"]) + int(rank["num_waiting_reqs"]) for rank in ranks)
            return Load(in_flight, sum(int(rank["total_received_reqs"]) for rank in ranks))
        return None

    def is_healthy(self) -> bool:
        with contextlib.suppress(NotRunError, HttpError):
            self._http.request("/health", 30, {})  # it generates a token for that
            return True
        return False

    def version(self) -> str:
        with _as_sglang():
            info = self.request("/server_info", 30)
            return self._http.without_key(str(info["version"]))[:100]

    def shown_flags(self) -> list[str]:
        """Return those of the running server's flags that the rules read."""
        words = []
        with _as_sglang():
            info = self.request("/server_info")
            for name in _SHOWN.split():
                value = info.get(name)
                if value not in (None, False, info["model_path"]):
                    words += self._as_words(name, value)
        return words

    def _as_words(self, name: str, value: object) -> list[str]:
        """Return a setting as the words of a command line, written so that no value can be mistaken for a flag."""
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            return [flag]
        if isinstance(value, list):
            return [flag, *(str(item).lstrip("-") for item in value)]
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        return [f"{flag}={self._http.without_key(text)}"]

    def base_model(self) -> tuple[str, str]:
        with _as_sglang():
            name = self._base_name
            source = str(self.request("/model_info")["model_path"])
            return name, self._http.without_key(source)

    @cached_property
    def _base_name(self) -> str:
        with _as_sglang():
            models = self.request("/v1/models")["data"]
            base = next(model for model in models if not model.get("parent"))
            return str(base["id"])

    def adapters(self) -> dict[str, str]:
        with _as_sglang():
            models = self.request("/v1/models")["data"]
            return {str(model["id"]): str(model.get("root") or "") for model in models if model.get("parent")}

    def served_model(self, name: str, base_name: str) -> SglangModel:
        return SglangModel(self, name, base_name)

    def tokenize(self, model: str, text: str) -> list[int]:
        return self._tokens(model=model, prompt=text)

    def chat_prompt(self, model: str, chat: Chat) -> list[int]:
        return self._tokens(**chat_request(model, chat))

    def _tokens(self, **body: Any) -> list[int]:
        with _as_sglang():
            return [int(token) for token in self.request("/tokenize", **body)["tokens"]]

    def stops_at(self, model: str, token: str) -> bool:
        ids = self._tokens(model=model, prompt=token, add_special_tokens=False)
        logit_bias = {str(token_id): 100 for token_id in ids[-1:]}
        options = {"max_new_tokens": 2, "temperature": 0, "logit_bias": logit_bias}
        with _as_sglang():
            ending = self.generate(model, text="Hi", sampling_params=options)["finish_reason"]
            return len(ids) == 1 and ending["type"] == "stop"

    def log_probabilities(self, model: str, token_ids: Sequence[int], *, with_head_lora: bool = False) -> list[float]:
        options = {"return_logprob": True, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 1}}
        with _as_sglang():
            positions = self.generate(model, input_ids=token_ids, **options)["input_token_logprobs"]
            return [as_number(position[0]) for position, _ in zip(positions[1:], token_ids[1:], strict=True)]

    def generate(self, model: str, **body: Any) -> Any:
        """Send a request to `/generate`, and return the `meta_info` of its answer.

        An adapter is named in `lora_path`. If its name were only given as the model, the base model would answer.
        """
        lora_path = None if model == self._base_name else model
        return self.request("/generate", **body, lora_path=lora_path)["meta_info"]

    def pooled(
        self, model: str, task: Output, texts: Sequence[Sequence[int]], *, activation: bool | None = False
    ) -> list[list[float]]:
        raise NotRunError("On SGLang, only models that generate text are tested.", "Test it on vLLM.")

    def activity(self) -> None:
        """Return None. A deployment needs no metrics, because each request keeps the weights that it began with."""

    def may_have_run_adapters(self, seconds: float) -> bool:
        return self.is_shared

    def unload_request(self, name: str) -> tuple[str, dict[str, str]]:
        return self._url + _UNLOAD, {"lora_name": name}

    def unload(self, name: str, seconds: float = _UNLOAD_SECONDS) -> bool:
        """Unload an adapter once its requests have ended. Return False if the server has no such adapter."""
        try:
            self._manage(_UNLOAD, seconds, lora_name=name)
        except HttpError as error:
            if "does not exist" not in str(error):
                raise
            return False
        return True

    def check_loading(self) -> None:
        """Unload a name that it does not have, which needs the same key and the same flags as a load."""
        with contextlib.suppress(HttpError):  # a load will say what is wrong
            self.unload(f"{TEMPORARY_PREFIX}absent")

    def load(self, name: str, path: str, *, fused_experts: bool, replace: bool = False) -> None:
        """Load an adapter. An interrupt waits for the answer, so that a request to undo the load cannot overtake it."""
        action = self._replace if replace else self._load
        uninterrupted(partial(action, name, path))

    def _load(self, name: str, path: str) -> None:
        try:
            self._manage("/load_lora_adapter", self._seconds_left(), lora_name=name, lora_path=path)
        except HttpError as error:
            if error.status != 400 or not error.from_api:
                raise
            if "Repo id must" in str(error):  # it takes a folder that is not there for a Hub id
                raise NotVisibleError(
                    "The server cannot see the adapter's folder.",
                    "SGLang opens the path itself: run this on its machine, or mount the folder there at that path.",
                ) from None
            if "LoRA is not enabled" in str(error) or "dynamic lora loading" in str(error):
                raise KeyRefusedError(
                    f"The server loads no adapter while it runs ({error}).",
                    "Start it with --enable-lora, --max-lora-rank and --lora-target-modules, and without --dp-size.",
                ) from None
            raise HttpError(500, str(error), from_api=True) from None  # which stands for a rejected adapter

    def _replace(self, name: str, path: str) -> None:
        """Give a name that is in use to another adapter.

        The name has to be unloaded first, and any request that arrives before the new load makes SGLang load the old
        adapter again. But all loads and unloads wait in one queue. So this keeps several loads waiting in that queue.
        They are refused while the name is in use, and one of them comes right after the unload. The requests behind
        it get the new adapter.
        """
        for _ in range(_ATTEMPTS):
            if self.adapters().get(name) == path:
                return

            unloaded: futures.Future[bool] = futures.Future()
            loads = [in_background(partial(self._load_when_free, name, path, unloaded)) for _ in range(_WAITING_LOADS)]
            try:
                self.unload(name, self._seconds_left())
            finally:
                unloaded.set_result(True)
                futures.wait(loads)
            for load in loads:
                load.result()

        if self.adapters().get(name) != path:
            raise NotRunError(f"Requests for {name} keep loading the earlier adapter again.", "Try again.")

    def _load_when_free(self, name: str, path: str, unloaded: "futures.Future[bool]") -> None:
        """Repeat the load while the name is in use. The last attempt is the first one that starts after the unload."""
        is_last_attempt = False
        while not is_last_attempt:
            is_last_attempt = unloaded.done()
            try:
                self._load(name, path)
                return
            except HttpError as error:
                if "already loaded" not in str(error):
                    raise

    def _manage(self, route: str, seconds: float, **body: str) -> None:
        try:
            self._admin.request(route, seconds, body)
        except KeyRefusedError:
            raise KeyRefusedError(
                "The server does not let this client load adapters.",
                "Start it with --admin-api-key, and put that key in SGLANG_ADMIN_API_KEY.",
            ) from None
