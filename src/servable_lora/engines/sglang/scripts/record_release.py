"""Record what the installed SGLang does with LoRA on the requested architectures, or on all if none is requested.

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
    def __init__(self, launcher: cpu_server.Launcher, names: layer_effects.Names) -> None:
        self._launcher = launcher
        self._names = names

    def describe(self, architecture: str) -> dict[str, Any]:
        """Return what SGLang does with LoRA on this architecture, with untied embeddings and with tied ones."""
        try:
            facts = self._measure(architecture, tied=False)
        except ValueError:  # some of SGLang's models always tie the output layer to the embedding
            return self._measure(architecture, tied=True)

        if "fails_with_all" not in facts:
            facts["when_tied"] = {}
            with contextlib.suppress(Exception):
                facts["when_tied"] = self._measure(architecture, tied=True, only_embeddings=True)["layers"]
        return facts

    def _measure(self, architecture: str, *, tied: bool, only_embeddings: bool = False) -> dict[str, Any]:
        folder = Path(tempfile.mkdtemp())
        model = tiny_models.save(architecture, folder, tied=tied)
        kinds = layer_effects.kinds_of_layers(model, self._names)
        if only_embeddings:
            embeddings = {model.get_input_embeddings(), model.get_output_embeddings()}
            kinds = [layers for layers in kinds if embeddings & set(layers.values())]

        try:
            with self._server(folder, ["all"]) as server:
                logged_targets = re.findall(r"'all' resolved to (\[.*?\])", server.log.read_text())
                targets = ast.literal_eval(logged_targets[0])
                return {"targets": targets, "layers": layer_effects.measure(server, model, kinds, self._names)}
        except cpu_server.NotStartedError as error:
            if "/lora/" not in str(error) or only_embeddings:
                raise

        with self._server(folder, IN_BLOCKS) as server:  # some models fail once their embedding is prepared for LoRA
            layers = layer_effects.measure(server, model, kinds, self._names)
            return {"targets": IN_BLOCKS, "layers": layers, "fails_with_all": True}

    @contextlib.contextmanager
    def _server(self, folder: Path, targets: list[str]) -> Iterator[cpu_server.Server]:
        flags = ["--enable-lora", "--max-lora-rank", "16", "--lora-target-modules", *targets]
        flags += ["--skip-tokenizer-init", "--api-key", cpu_server.Server.key]
        with cpu_server.Server(self._launcher, str(folder), flags, folder).running() as server:
            yield server


def _reason(error: Exception) -> str:
    """Return one short line about the error. If its message is a server's log, use the last exception in that log."""
    logged = re.findall(r"\w+(?:Error|Exception): .*", str(error))
    reason = logged[-1] if logged else f"{type(error).__name__}: {error}"
    return " ".join(reason.split())[:300]


def main(request_file: str, reply_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    tempfile.tempdir = str(Path(reply_file).parent)
    torch.set_num_threads(1)

    architectures = {}
    unknown = {}
    with cpu_server.launcher(sys.executable) as launcher:
        recorder = Recorder(launcher, layer_effects.Names(**request["names"]))
        registered = set(launcher.installation["registered"])
        if request["architectures"]:
            names = set(request["architectures"])
        else:
            names = {name for name in {*registered, *request["known"]} if tiny_models.exists(name)}

        # SGLang can also serve an architecture through transformers' own code.
        unregistered = sorted(name for name in names - registered if not tiny_models.exists(name))
        if not unregistered:
            for name in sorted(names):
                try:
                    architectures[name] = recorder.describe(name)
                except Exception as error:  # what cannot be built or run stays unknown
                    unknown[name] = _reason(error)

    reply = {"architectures": architectures, "unknown": unknown, "unregistered": unregistered}
    Path(reply_file).write_text(json.dumps(launcher.installation | reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
