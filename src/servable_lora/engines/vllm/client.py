"""A vLLM server's HTTP routes."""

import contextlib
import json
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts.evidence import Output
from servable_lora.engines.http_client import HttpClient
from servable_lora.errors import HttpError, NotRunError
from servable_lora.formats.chat_templates import Chat

_UNLOAD_SECONDS = 10
_POOLING_ROUTES: dict[Output, tuple[str, str, dict[str, Any]]] = {
    "classify": ("/classify", "probs", {"use_activation": False}),
    "embed": ("/v1/embeddings", "embedding", {}),
}


class VllmServer:
    def __init__(self, url: str, key: str | None, seconds_left: Callable[[], float]) -> None:
        self._http, self._seconds_left = HttpClient(url.rstrip("/").removesuffix("/v1"), key), seconds_left
        self._reads_prompts = True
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
        request: dict[str, Any] = {"model": model, "messages": list(map(_as_request, chat["messages"]))}
        request |= {"tools": chat["tools"]} if chat.get("tools") else {}
        with _as_vllm():
            with contextlib.suppress(HttpError):  # the prompt may be too long, or the server may have no tool parser
                reply = self.request("/v1/chat/completions", **request, max_tokens=1, return_token_ids=True)
                return [int(token) for token in json.loads(reply)["prompt_token_ids"]]
            return [int(token) for token in json.loads(self.request("/tokenize", **request))["tokens"]]

    @contextlib.contextmanager
    def adapter(self, folder: Path, *, fused_experts: bool) -> Iterator[str]:
        """The name must be new, because the prefix cache goes by name."""
        name = f"servable-lora-{uuid.uuid4().hex}"
        layout = {"is_3d_lora_weight": True} if fused_experts else {}
        try:
            self._load(name, folder, layout)
            yield name
        finally:
            try:
                self._http.request("/v1/unload_lora_adapter", _UNLOAD_SECONDS, {"lora_name": name})  # even out of time
            except (HttpError, NotRunError) as error:
                self.left_loaded |= getattr(error, "status", None) != 404

    def _load(self, name: str, folder: Path, layout: dict[str, Any]) -> None:
        try:
            self.request("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder.absolute()), **layout)
        except HttpError as error:
            if error.status == 404 and name in str(error):
                raise NotRunError(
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
        """On a GPU, `prompt_logprobs` applies LoRA on lm_head to only one position. From 0.35 it is refused then."""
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
                return [_number(at[str(id_)]["logprob"]) for at, id_ in zip(positions, token_ids[1:], strict=True)]
            except HttpError as error:
                if "prompt_logprob" not in str(error):
                    raise
                self._reads_prompts = False
        steps = (  # it is made to generate each token in turn
            self._complete(prompt=token_ids[:n], allowed_token_ids=[token_ids[n]], logprobs=0, **common)
            for n in range(1, len(token_ids))
        )
        return [_number(step["logprobs"]["token_logprobs"][0]) for step in steps]

    def pooled(self, model: str, task: Output, texts: Sequence[Sequence[int]]) -> list[list[float]]:
        route, field, options = _POOLING_ROUTES[task]
        try:
            with _as_vllm():
                replies = (self.request(route, model=model, input=text, **options) for text in texts)
                return [list(map(_number, json.loads(reply)["data"][0][field])) for reply in replies]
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


def _as_request(message: dict[str, Any]) -> dict[str, Any]:
    """Templates get the arguments of a tool call as an object, and OpenAI's protocol sends them as text."""
    calls = [
        {"id": "call00000", **call, "function": {**call["function"], "arguments": json.dumps(arguments)}}
        if isinstance(arguments := call["function"].get("arguments"), dict)
        else call
        for call in message.get("tool_calls") or ()
    ]
    return message | ({"tool_calls": calls} if calls else {})


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)


@contextlib.contextmanager
def _as_vllm() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError, OverflowError):
        raise NotRunError("The server does not answer as vLLM does.", "Pass the URL of vLLM itself.") from None
