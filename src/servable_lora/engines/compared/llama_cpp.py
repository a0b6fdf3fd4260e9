"""llama.cpp's server."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from servable_lora.artifacts.stages import StageName
from servable_lora.engines.compared.openai_server import OpenAIModel, OpenAIServer
from servable_lora.engines.compared_model import TOP_TOKENS, Prediction, Sampling, ShownPrompt, differing_settings
from servable_lora.engines.requests import answering_as, as_number, chat_request, if_shown
from servable_lora.errors import HttpError
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.token_codec import TokenCodec

BUILT_IN_SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05, "repetition_penalty": 1.0}
_as_llama_cpp = partial(answering_as, "llama.cpp")


class LlamaCppServer(OpenAIServer):
    key = "llama.cpp"
    name = "llama.cpp"

    def version(self) -> str:
        with _as_llama_cpp():
            return self._http.without_key(str(self.request("/props")["build_info"]))[:100]

    def served_model(self, name: str) -> "LlamaCppModel":
        return LlamaCppModel(self, name)


class LlamaCppModel(OpenAIModel):
    remedies: Mapping[StageName, str] = {
        "text": "Start llama-server with --jinja, and with the template of training in --chat-template-file. "
        "Give it the template's variables, such as date_string, with --chat-template-kwargs.",
        "tokens": "Convert the model again, with the tokenizer of training in its folder.",
        "sampling": "Start llama-server with --temp, --top-p, --top-k, --min-p and --repeat-penalty set to those.",
        "stop": "Make it the eos_token in tokenizer_config.json and config.json, and convert the model again.",
    }

    def __init__(self, server: OpenAIServer, name: str, switched_off: Sequence[int] = ()) -> None:
        super().__init__(server, name)
        self._switched_off = switched_off
        """The ids of the server's adapters, if this stands for the base model."""

    def _request(self, route: str, **body: Any) -> Any:
        return self._server.request(route, model=self._name, **body)

    def prompt(self, chat: Chat) -> ShownPrompt:
        with _as_llama_cpp():
            text = str(self._server.request("/apply-template", **chat_request(self._name, chat))["prompt"])
        return ShownPrompt(text, self.tokens(text, add_special_tokens=True))

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        with _as_llama_cpp():
            reply = self._request("/tokenize", content=text, add_special=add_special_tokens)
            return [int(token) for token in reply["tokens"]]

    def other_sampling(self, stated: Sampling) -> dict[str, float] | None:
        with if_shown(), _as_llama_cpp():
            shown = self._complete([0], forced=None, n_predict=0)["generation_settings"]
            shown["repetition_penalty"] = shown["repeat_penalty"]
            settings = {name: round(float(shown[name]), 6) for name in BUILT_IN_SAMPLING}
            return differing_settings(stated, settings, BUILT_IN_SAMPLING)
        return None

    def stops_at(self, token: str, token_id: int | None) -> bool | None:
        ids = self.tokens(token)
        if len(ids) != 1:
            return False
        with if_shown(), _as_llama_cpp():
            return bool(self._complete(self.tokens("Hi"), forced=ids[0], n_predict=2)["stop_type"] == "eos")
        return None

    def predictions(self, ids: Sequence[int], first: int, codec: TokenCodec | None) -> list[Prediction]:
        """Ask for one position after the other, so that the server's cache has all tokens but the last."""
        return [self._predict(ids[:end], ids[end]) for end in range(first, len(ids))]

    def _predict(self, start: Sequence[int], token: int) -> Prediction:
        with if_shown(), _as_llama_cpp():
            try:
                reply = self._complete(start, forced=token, n_predict=1, n_probs=TOP_TOKENS)
            except HttpError as error:  # it cannot answer with a part of a character
                if error.status != 500 or not error.from_api:
                    raise
                reply = self._complete(start, forced=self._whole_token, n_predict=1, n_probs=TOP_TOKENS)
            for chosen in reply.get("completion_probabilities") or ():
                return {int(entry["id"]): as_number(entry["logprob"]) for entry in (chosen, *chosen["top_logprobs"])}
        return {}

    @cached_property
    def _whole_token(self) -> int:
        return self.tokens("a")[-1]

    def _complete(self, ids: Sequence[int], *, forced: int | None, **settings: Any) -> Any:
        """The log-probabilities in the reply are those from before the bias and the temperature."""
        if forced is not None:
            settings |= {"logit_bias": [[forced, 1000]], "temperature": 0}
        if self._switched_off:
            settings["lora"] = [{"id": adapter_id, "scale": 0} for adapter_id in self._switched_off]
        return self._request("/completion", prompt=ids, **settings)

    def without_adapter(self) -> "LlamaCppModel | None":
        with contextlib.suppress(HttpError), _as_llama_cpp():
            adapter_ids = [int(adapter["id"]) for adapter in self._server.request("/lora-adapters")]
            if adapter_ids:
                return LlamaCppModel(self._server, self._name, adapter_ids)
        return None

    def is_quantized(self) -> bool:
        with _as_llama_cpp():
            sizes = self._server.request("/v1/models")["data"][0].get("meta")
            return bool(sizes) and sizes["size"] < 2 * sizes["n_params"]
