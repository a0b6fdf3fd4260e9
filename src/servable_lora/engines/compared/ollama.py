"""Ollama's server."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from servable_lora.artifacts.stages import StageName
from servable_lora.engines.compared.openai_server import OpenAIModel, OpenAIServer
from servable_lora.engines.compared_model import TOP_TOKENS, Sampling, ShownPrompt, differing_settings
from servable_lora.engines.requests import answering_as, as_number, chat_request, if_shown
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.gguf_files import STOP_TOKENS_BY_NAME, stop_ids_in

BUILT_IN_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.0, "repetition_penalty": 1.1}
_as_ollama = partial(answering_as, "Ollama")


class OllamaServer(OpenAIServer):
    key = "ollama"
    name = "Ollama"

    def version(self) -> str:
        with _as_ollama():
            return self._http.without_key(str(self.request("/api/version")["version"]))[:100]

    def models(self) -> list[str]:
        return [name.removesuffix(":latest") for name in super().models()]

    def served_model(self, name: str) -> "OllamaModel":
        return OllamaModel(self, name)


class OllamaModel(OpenAIModel):
    remedies: Mapping[StageName, str] = {
        "text": "Ollama does not run the model's own template. Correct TEMPLATE and SYSTEM in the Modelfile.",
        "tokens": "Convert the model again with llama.cpp's converter, with the tokenizer of training in its folder.",
        "sampling": "Set those with PARAMETER in the Modelfile.",
        "stop": "Add it to the Modelfile, with PARAMETER stop.",
    }

    @cached_property
    def _shown(self) -> Any:
        return self._server.request("/api/show", model=self._name)

    @cached_property
    def _parameters(self) -> dict[str, list[Any]]:
        """The values of each PARAMETER of its Modelfile."""
        parameters = defaultdict(list)
        for line in self._shown.get("parameters", "").splitlines():
            name, _, value = line.partition(" ")
            try:
                parameters[name].append(json.loads(value))
            except ValueError:  # Go writes some characters in a way that JSON does not have
                parameters[name].append(value.strip())
        return dict(parameters)

    def prompt(self, chat: Chat) -> ShownPrompt:
        request = chat_request(self._name, chat)
        with _as_ollama():
            reply = self._server.request("/v1/chat/completions", **request, max_tokens=1, _debug_render_only=True)
            if "_debug_info" not in reply:
                return super().prompt(chat)

            text = str(reply["_debug_info"]["rendered_template"])
            ids, length = self._tokenize(text)
            if ids is None:
                return ShownPrompt(text, length=length)
            if length == len(ids) + 1:
                return ShownPrompt(text, [int(self._shown["model_info"]["tokenizer.ggml.bos_token_id"]), *ids])
            return ShownPrompt(text, ids[-length:])  # it drops the start of a prompt that is longer than its context

    def tokens(self, text: str, *, add_special_tokens: bool = False) -> Sequence[int] | None:
        with if_shown(), _as_ollama():
            ids, _ = self._tokenize(text)
            return None if add_special_tokens else ids
        return None

    def _tokenize(self, text: str) -> tuple[list[int] | None, int]:
        """Return the text's own ids, and how many the model is given.

        It has no route for this, but a reply's `context` has the ids of the prompt and the answer. So the answer is
        made empty, by naming it as a stop string.
        """
        generate = partial(self._generate, text, template="{{ .Prompt }}")
        reply = generate(stop=[])
        if reply["response"]:
            reply = generate(stop=[reply["response"]])
        length = int(reply["prompt_eval_count"])
        if reply["response"] or not reply.get("context"):
            return None, length
        return [int(token) for token in reply["context"]], length

    def _generate(self, text: str, *, stop: list[str], **fields: Any) -> Any:
        options = {"num_predict": 1, "temperature": 0, "stop": stop}
        body = {"model": self._name, "prompt": text, "stream": False, "options": options}
        return self._server.request("/api/generate", **body, **fields)

    def other_sampling(self, stated: Sampling) -> dict[str, float]:
        with _as_ollama():
            shown = {}
            for name in BUILT_IN_SAMPLING:
                for value in self._parameters.get(name.replace("repetition", "repeat"), ()):
                    shown[name] = float(value)
        return differing_settings(stated, shown, BUILT_IN_SAMPLING)

    def stops_at(self, token: str, token_id: int | None) -> bool | None:
        """No request makes it generate a given token, so this goes by what it shows."""
        with _as_ollama():
            if token in self._parameters.get("stop", ()) or token_id in stop_ids_in(self._shown["model_info"].get):
                return True
        if token_id is None or token in STOP_TOKENS_BY_NAME:  # only one of Ollama's two runners knows those
            return None
        return False

    def is_quantized(self) -> bool:
        with _as_ollama():
            return "Q" in self._shown["details"]["quantization_level"]

    def _next_tokens(self, text: str) -> tuple[int | None, dict[str, float]]:
        reply = self._generate(text, stop=[], raw=True, logprobs=True, top_logprobs=TOP_TOKENS)
        positions = reply.get("logprobs") or [{}]  # there are none if the answer ends here
        top = positions[0].get("top_logprobs") or ()
        return reply.get("prompt_eval_count"), {str(entry["token"]): as_number(entry["logprob"]) for entry in top}
