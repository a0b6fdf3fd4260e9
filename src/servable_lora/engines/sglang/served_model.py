"""A model or an adapter on an SGLang server, as a comparison sees it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.stages import StageName
from servable_lora.engines.compared_model import (
    TOP_TOKENS,
    Prediction,
    Sampling,
    ShownPrompt,
    differing_settings,
    sampling_in,
)
from servable_lora.engines.requests import answering_as, as_number, greedy_answer, if_shown
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.small_files import read_optional
from servable_lora.formats.token_codec import TokenCodec

_as_sglang = partial(answering_as, "SGLang")


class _Routes(Protocol):
    def request(self, route: str, timeout: float = ..., **body: Any) -> Any: ...
    def generate(self, model: str, **body: Any) -> Any: ...
    def chat_prompt(self, model: str, chat: Chat) -> list[int]: ...
    def stops_at(self, model: str, token: str) -> bool: ...


class SglangModel:
    subject = "server"
    remedies: Mapping[StageName, str] = {
        "text": "Check the server's --chat-template, --tokenizer-path and --default-chat-template-kwargs.",
        "tokens": "Give the server the tokenizer of training, with --tokenizer-path.",
        "sampling": "Check the server's --sampling-defaults, and the generation_config.json of its model.",
        "stop": "Start the server with the --json-model-override-args that `servable-lora verify` prints.",
    }

    def __init__(self, client: _Routes, name: str, base_name: str) -> None:
        self._client = client
        self._name = name
        self._base_name = base_name

    def prompt(self, chat: Chat) -> ShownPrompt:
        ids = self._client.chat_prompt(self._base_name, chat)
        with if_shown(), _as_sglang():
            reply = self._client.request("/detokenize", model=self._base_name, tokens=ids, skip_special_tokens=False)
            return ShownPrompt(str(reply["text"]), ids)
        return ShownPrompt(ids=ids)

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> list[int] | None:
        with if_shown(), _as_sglang():
            reply = self._client.request(
                "/tokenize", model=self._base_name, prompt=text, add_special_tokens=add_special_tokens
            )
            return [int(token) for token in reply["tokens"]]
        return None

    def other_sampling(self, stated: Sampling) -> dict[str, float] | None:
        """It shows only where its defaults come from (configs/model_config.py, `get_default_sampling_params`)."""
        with _as_sglang():
            info = self._client.request("/server_info")
            if info.get("sampling_defaults") != "model":
                return differing_settings(stated, {})
            folder = local_folder(str(info["model_path"]), info.get("revision"))
        if folder is None:
            return None
        return differing_settings(stated, sampling_in(read_optional(folder / "generation_config.json")))

    def stops_at(self, token: str, token_id: int | None) -> bool | None:
        with if_shown():
            return self._client.stops_at(self._base_name, token)
        return None

    def predictions(self, ids: Sequence[int], first: int, codec: TokenCodec | None) -> list[Prediction]:
        wanted = {"return_logprob": True, "logprob_start_len": first - 1, "top_logprobs_num": TOP_TOKENS}
        number = len(ids) - first
        with if_shown(), _as_sglang():
            reply = self._client.generate(self._name, input_ids=ids, sampling_params={"max_new_tokens": 1}, **wanted)
            positions = zip(reply["input_token_logprobs"][-number:], reply["input_top_logprobs"][-number:], strict=True)
            return [_prediction([own, *top]) for own, top in positions]
        return [{} for _ in range(number)]

    def answer(self, chat: Chat, max_tokens: int) -> str:
        model = self._name
        if self._name != self._base_name:
            model = f"{self._base_name}:{self._name}"
        with _as_sglang():
            return greedy_answer(self._client.request, model, chat, max_tokens)

    def without_adapter(self) -> "SglangModel | None":
        if self._name == self._base_name:
            return None
        return SglangModel(self._client, self._base_name, self._base_name)

    def is_quantized(self) -> bool:
        return False


def _prediction(entries: list[Any]) -> Prediction:
    return {int(token_id): as_number(value) for value, token_id, _text in entries}
