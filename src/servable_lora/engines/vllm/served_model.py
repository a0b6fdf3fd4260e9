"""A model or an adapter on a vLLM server, as a comparison sees it."""

import json
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from servable_lora.artifacts.stages import StageName
from servable_lora.engines.compared_model import NEUTRAL_SAMPLING, TOP_TOKENS, Prediction, Sampling, ShownPrompt
from servable_lora.engines.pacer import Pacer
from servable_lora.engines.requests import answering_as, as_number, greedy_answer, if_shown
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.token_codec import TokenCodec

_as_vllm = partial(answering_as, "vLLM")
_SAMPLED_PROMPT = "The quick brown fox jumps over the lazy dog: red, green, red, green, blue, red, and"
_SAMPLES: tuple[dict[str, float], ...] = ({"max_tokens": 32}, {"max_tokens": 16, "temperature": 0})
"""A greedy answer soon repeats itself, and so shows a repetition penalty best."""


class _Sample(NamedTuple):
    tokens: list[str]
    top_log_probabilities: list[float]


def _have_other_settings(one: _Sample, other: _Sample) -> bool:
    """Whether the two chose different tokens from the same predictions.

    On a busy server the predictions themselves can differ, and then other tokens show nothing.
    """
    for token, top, other_token, other_top in zip(*one, *other, strict=False):
        if not abs(top - other_top) < 1e-5:
            return False
        if token != other_token:
            return True
    return False


class _Routes(Protocol):
    pacer: Pacer

    def request(self, route: str, timeout: float = ..., **body: Any) -> bytes: ...
    def chat_prompt(self, model: str, chat: Chat) -> list[int]: ...
    def stops_at(self, model: str, token: str) -> bool: ...


class VllmModel:
    subject = "server"
    remedies: Mapping[StageName, str] = {
        "text": "Check the server's --chat-template, --tokenizer and --default-chat-template-kwargs.",
        "tokens": "Give the server the tokenizer of training, with --tokenizer.",
        "sampling": "Check the server's --generation-config and --override-generation-config.",
        "stop": "Start the server with the --generation-config that `servable-lora verify` prints.",
    }

    def __init__(self, client: _Routes, name: str, base_name: str) -> None:
        self._client = client
        self._name = name
        self._base_name = base_name

    def _request(self, route: str, **body: Any) -> Any:
        return json.loads(self._client.request(route, **body))

    def prompt(self, chat: Chat) -> ShownPrompt:
        ids = self._client.chat_prompt(self._base_name, chat)
        with if_shown(), _as_vllm():
            text = self._request("/detokenize", model=self._base_name, tokens=ids)["prompt"]
            return ShownPrompt(str(text), ids)
        return ShownPrompt(ids=ids)

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> list[int] | None:
        with if_shown(), _as_vllm():
            reply = self._request(
                "/tokenize", model=self._base_name, prompt=text, add_special_tokens=add_special_tokens
            )
            return [int(token) for token in reply["tokens"]]
        return None

    def other_sampling(self, stated: Sampling) -> dict[str, None] | None:
        """vLLM does not show its defaults. With one seed, only the same settings give the same tokens."""
        wanted = {**NEUTRAL_SAMPLING, **stated}
        wanted["top_k"] = int(wanted["top_k"])
        with if_shown():
            for fixed in _SAMPLES:
                right = self._sample(wanted | fixed)
                usual = self._sample(fixed)
                if usual.tokens == right.tokens:
                    continue

                differing = []
                for name in wanted.keys() - fixed.keys():
                    all_but_this = {other: value for other, value in wanted.items() if other != name}
                    if _have_other_settings(self._sample(all_but_this | fixed), right):
                        differing.append(name)
                return dict.fromkeys(sorted(differing)) or None
            return {}
        return None

    def _sample(self, settings: Sampling) -> _Sample:
        request = {"model": self._base_name, "prompt": _SAMPLED_PROMPT, "seed": 0, "ignore_eos": True}
        wanted = {"logprobs": 2, "return_tokens_as_token_ids": True, "cache_salt": uuid.uuid4().hex}
        with _as_vllm():
            shown = self._request("/v1/completions", **request, **wanted, **settings)["choices"][0]["logprobs"]
            return _Sample(list(shown["tokens"]), [max(map(as_number, top.values())) for top in shown["top_logprobs"]])

    def stops_at(self, token: str, token_id: int | None) -> bool | None:
        with if_shown():
            return self._client.stops_at(self._base_name, token)
        return None

    def predictions(self, ids: Sequence[int], first: int, codec: TokenCodec | None) -> list[Prediction]:
        salt = uuid.uuid4().hex
        steps = [partial(self._predict, ids[:end], ids[end], salt) for end in range(first, len(ids))]
        return self._client.pacer.send_all(steps)

    def _predict(self, start: Sequence[int], token: int, salt: str) -> Prediction:
        forced = {"allowed_token_ids": [token], "max_tokens": 1, "temperature": 0, "cache_salt": salt}
        wanted = {"logprobs": TOP_TOKENS, "return_tokens_as_token_ids": True}
        with if_shown(), _as_vllm():
            reply = self._request("/v1/completions", model=self._name, prompt=start, **forced, **wanted)
            top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
            return {int(name.removeprefix("token_id:")): as_number(value) for name, value in top.items()}
        return {}

    def answer(self, chat: Chat, max_tokens: int) -> str:
        with _as_vllm():
            return greedy_answer(self._request, self._name, chat, max_tokens)

    def without_adapter(self) -> "VllmModel | None":
        if self._name == self._base_name:
            return None
        return VllmModel(self._client, self._base_name, self._base_name)

    def is_quantized(self) -> bool:
        return False
