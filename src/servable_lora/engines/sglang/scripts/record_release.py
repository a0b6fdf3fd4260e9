"""Record what the installed SGLang does with LoRA on the architectures in the request, or else on all.

SGLang uses an adapter's tensors only at a request, so a real server is started on a tiny model of each, on a CPU.
A model that does not run there, or runs differently without any adapter, stays unknown.
"""

import ast
import contextlib
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cpu_server
import layer_effects
import tiny_models
import torch

IN_BLOCKS = ["down_proj", "gate_up_proj", "o_proj", "qkv_proj"]


class Recorder:
    def __init__(self, launcher: Any, names: Any) -> None:
        self._launcher, self._names = launcher, names

    def describe(self, architecture: str) -> dict[str, Any]:
        """Some of SGLang's models always tie the output layer to the embedding."""
        try:
            found = self._measure(architecture, tied=False)
        except ValueError:
            return self._measure(architecture, tied=True)
        if "fails_with_all" not in found:
            found["when_tied"] = {}
            with contextlib.suppress(Exception):
                found["when_tied"] = self._measure(architecture, tied=True, only_embeddings=True)["layers"]
        return found

    def _measure(self, architecture: str, *, tied: bool, only_embeddings: bool = False) -> dict[str, Any]:
        model = tiny_models.save(architecture, folder := Path(tempfile.mkdtemp()), tied=tied)
        kinds = layer_effects.kinds_of_layers(model, self._names)
        if only_embeddings:
            embeddings = {model.get_input_embeddings(), model.get_output_embeddings()}
            kinds = [layers for layers in kinds if embeddings & {*layers.values()}]
        try:
            with self._server(folder, ["all"]) as server:
                targets = ast.literal_eval(re.findall(r"'all' resolved to (\[.*?\])", server.log.read_text())[0])
                return {"targets": targets, "layers": layer_effects.measure(server, model, kinds, self._names)}
        except cpu_server.NotStartedError as error:
            if "/lora/" not in str(error) or only_embeddings:
                raise
        with self._server(folder, IN_BLOCKS) as server:  # some models fail once their embedding is prepared for LoRA
            layers = layer_effects.measure(server, model, kinds, self._names)
            return {"targets": IN_BLOCKS, "layers": layers, "fails_with_all": True}

    @contextlib.contextmanager
    def _server(self, folder: Path, targets: list[str]) -> Iterator[Any]:
        flags = ["--enable-lora", "--max-lora-rank", "16", "--lora-target-modules", *targets]
        flags += ["--skip-tokenizer-init", "--api-key", cpu_server.Server.key]
        with cpu_server.Server(self._launcher, str(folder), flags, folder).running() as server:
            yield server


def main(request_file: str, reply_file: str) -> None:
    request, found, unknown = json.loads(Path(request_file).read_text()), {}, {}
    tempfile.tempdir = str(Path(reply_file).parent)
    torch.set_num_threads(1)
    with cpu_server.launcher(sys.executable) as launcher:
        recorder = Recorder(launcher, layer_effects.Names(**request["names"]))
        registered = set(launcher.installation["registered"])
        names = set(request["architectures"] or filter(tiny_models.exists, {*registered, *request["known"]}))
        unregistered = sorted(name for name in names - registered if not tiny_models.exists(name))
        for name in [] if unregistered else sorted(names):  # it can also serve one through transformers' own code
            try:
                found[name] = recorder.describe(name)
            except Exception as error:  # what cannot be built or run stays unknown
                reasons = re.findall(r"\w+(?:Error|Exception): .*", str(error)) or [f"{type(error).__name__}: {error}"]
                unknown[name] = " ".join(reasons[-1].split())[:300]
    reply = {"architectures": found, "unknown": unknown, "unregistered": unregistered}
    Path(reply_file).write_text(json.dumps(launcher.installation | reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
