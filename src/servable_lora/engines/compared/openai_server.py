"""Any server with OpenAI's routes. The clients for llama.cpp and Ollama add what those servers show beyond them."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from servable_lora.artifacts.stages import StageName
from servable_lora.engines.compared_model import TOP_TOKENS, Prediction, Sampling, ServedModel, ShownPrompt
from servable_lora.engines.http_client import HttpClient
from servable_lora.engines.requests import answering_as, as_number, chat_request, greedy_answer, if_shown
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.token_codec import TokenCodec

KEY_VARIABLE = "SERVABLE_LORA_API_KEY"
"""It is not OPENAI_API_KEY, because that key must not go to whatever URL is compared with."""


class OpenAIServer:
    key = "openai"
    name = "an OpenAI-compatible server"

    def __init__(self, url: str, seconds_left: Callable[[], float]) -> None:
        self._seconds_left = seconds_left
        self._http = HttpClient(url.rstrip("/").removesuffix("/v1"), os.environ.get(KEY_VARIABLE), KEY_VARIABLE)

    def request(self, route: str, **body: Any) -> Any:
        with answering_as(self.name):
            return json.loads(self._http.request(route, self._seconds_left(), body))

    def version(self) -> str:
        """Return its version, or nothing. It raises an error if the server is of another kind."""
        self.models()
        return ""

    def models(self) -> list[str]:
        with answering_as(self.name):
            return [self._http.without_key(str(model["id"])) for model in self.request("/v1/models")["data"] or ()]

    def served_model(self, name: str) -> ServedModel:
        return OpenAIModel(self, name)


class OpenAIModel:
    subject = "server"
    remedies: Mapping[StageName, str] = {"text": "Give the server the chat template and the tokenizer of training."}

    def __init__(self, server: OpenAIServer, name: str) -> None:
        self._server = server
        self._name = name

    def prompt(self, chat: Chat) -> ShownPrompt:
        with if_shown(), answering_as(self._server.name):
            reply = self._server.request("/v1/chat/completions", **chat_request(self._name, chat), max_tokens=1)
            return ShownPrompt(length=_prompt_length(reply))
        return ShownPrompt()

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> Sequence[int] | None:
        return None

    def other_sampling(self, stated: Sampling) -> Mapping[str, float | None] | None:
        return None

    def stops_at(self, token: str, token_id: int | None) -> bool | None:
        return None

    def predictions(self, ids: Sequence[int], first: int, codec: TokenCodec | None) -> list[Prediction]:
        """Send each beginning as text. A position counts only if the server makes as many tokens of that text."""
        predictions: list[Prediction] = [{} for _ in ids[first:]]
        if codec is None:
            return predictions

        added = len(codec.encode("", add_special_tokens=True))
        own_start = list(ids[:added]) == codec.encode("", add_special_tokens=True)
        skipped = added if own_start else 0  # the server adds the BOS itself
        with if_shown():
            for end in range(first, len(ids)):
                text = codec.decode(ids[skipped:end])
                if not text or codec.encode(text) != list(ids[skipped:end]):
                    continue
                with answering_as(self._server.name):
                    length, top = self._next_tokens(text)
                if length in (end, None):
                    known = top.keys() & codec.ids_by_text.keys()
                    predictions[end - first] = {codec.ids_by_text[token]: top[token] for token in known}
        return predictions

    def _next_tokens(self, text: str) -> tuple[int | None, dict[str, float]]:
        """Return the number of the text's tokens, and the log-probabilities of the likeliest next ones."""
        settings = {"max_tokens": 1, "temperature": 1, "logprobs": TOP_TOKENS // 4}  # OpenAI's route allows 5
        reply = self._server.request("/v1/completions", model=self._name, prompt=text, **settings)
        logprobs = reply["choices"][0].get("logprobs") or {}
        positions = logprobs.get("top_logprobs") or [{}]
        return _prompt_length(reply), {token: as_number(value) for token, value in positions[0].items()}

    def answer(self, chat: Chat, max_tokens: int) -> str:
        with answering_as(self._server.name):
            return greedy_answer(self._server.request, self._name, chat, max_tokens)

    def without_adapter(self) -> ServedModel | None:
        return None

    def is_quantized(self) -> bool:
        return False


def _prompt_length(reply: Any) -> int | None:
    usage = reply.get("usage") or {}
    return int(usage.get("prompt_tokens") or 0) or None
