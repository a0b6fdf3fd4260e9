"""Record what a real SGLang server does with LoRA on each kind of layer of the tests' tiny models.

    python -m tools.facts.sglang_layers FOLDER PYTHON [MODEL_TYPE ...]      (or: make facts-sglang SGLANG=1.0.1)

Each adapter changes one kind of layer, and the server's log-probabilities are compared with transformers'. A model
that does not run here, or runs differently without any adapter, stays unknown.
"""

import ast
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from safetensors.torch import save_file

from servable_lora.artifacts import keys
from servable_lora.engines.record_files import Record, releases_in
from servable_lora.engines.sglang import layers
from tests.support import forward, sglang, tiny, zoo

RANK = 4
Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


def main(output: str, python: str, *chosen: str) -> None:
    torch.set_num_threads(1)
    found, version = {}, None
    with tempfile.TemporaryDirectory() as scratch, sglang.launcher(Path(scratch), python) as serve:
        for name in chosen or [name for name in forward.NAMES if not name.endswith("-tied")]:
            base = forward.save(name, Path(scratch, name))
            try:
                version, architecture, layout = describe(serve, base)
            except (sglang.NotStartedError, OSError, AssertionError) as error:
                reasons = re.findall(r"\w*(?:Error|Exception)\b.*", str(error)) or [repr(error)]
                print(f"{name} stays unknown: {reasons[-1][:200]}", file=sys.stderr)
            else:
                found[architecture] = layout
    file = Path(output, f"{version}.json")
    script = Path(__file__).with_name("sglang_flags.py")
    flags = json.loads(subprocess.check_output([python, script], env=os.environ | sglang.VARIABLES).splitlines()[-1])
    Record((Record.read(file).architectures if chosen else {}) | found, flags, {}).write(file)
    print(f"SGLang {version}: {len(found)} architectures")
    if earlier := {known: path for known, path in releases_in(file.parent).items() if known < Version(version)}:
        changes = Record.read(file).changes(Record.read(earlier[max(earlier)]))
        print(f"Changes since SGLang {max(earlier)}:", *changes, sep="\n  ")


def describe(serve: Any, base: Path) -> tuple[str, str, dict[str, Any]]:
    model, layout = zoo.load(base), {}
    with contextlib.ExitStack() as stack:
        try:
            engine = stack.enter_context(serve(sglang.command(base)))
            targets = ast.literal_eval(re.findall(r"'all' resolved to (\[.*?\])", engine.log.read_text())[0])
            _base_output(engine)
        except sglang.NotStartedError as error:
            if "/lora/" not in str(error):
                raise
            stack.close()  # some models fail once their embedding is prepared for LoRA
            targets, layout["fails_with_all"] = ["down_proj", "gate_up_proj", "o_proj", "qkv_proj"], True
            engine = stack.enter_context(serve(sglang.command(base, *sglang.FOR_ANY_ADAPTER[:-1], *targets)))
        version = engine.request("/server_info")["version"]
        supports = dict(_supports(engine, model, base))
    if "fails_with_all" in layout:
        supports |= dict.fromkeys(layers.EMBEDDINGS.values(), "rejected")
    if supports.pop(layers.EXPERTS, None) == "applied":
        layout["experts"] = {"modules": [layers.EXPERTS], "parts": layers.EXPERT_PARTS}
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if not (is_tied or "fails_with_all" in layout):
        tied = _when_tied(serve, model, base)
        layout["when_tied"] = {
            name: tied.get(name) for name in layers.EMBEDDINGS.values() if tied.get(name) != supports.get(name)
        }
    modules = {
        kind: sorted(n for n in supports if supports[n] == kind) for kind in sorted(filter(None, {*supports.values()}))
    }
    layout = {"modules": modules, "targets": targets, **{key: value for key, value in layout.items() if value}}
    return version, type(model).__name__, layout


def _when_tied(serve: Any, model: Any, base: Path) -> dict[str, str | None]:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
    model.get_output_embeddings().weight = model.get_input_embeddings().weight
    with contextlib.suppress(sglang.NotStartedError, OSError, AssertionError, RuntimeError):
        model.save_pretrained(tied := shutil.copytree(base, base.with_name(f"{base.name}-tied")))
        with serve(sglang.command(tied)) as engine:
            return dict(_supports(engine, model, tied, only=layers.EMBEDDINGS.values()))
    return {}


def _base_output(engine: Any) -> torch.Tensor:
    try:
        return engine.log_probabilities()
    except OSError:
        raise sglang.NotStartedError(engine.log.read_text()) from None


def _supports(engine: Any, model: Any, base: Path, only: Any = None) -> Iterator[tuple[str, str | None]]:
    untrained, served = tiny.log_probabilities(model), _base_output(engine)
    assert (untrained - served).abs().max() < 0.01, "AssertionError: it is another model in SGLang"
    kinds = defaultdict(dict)
    for name, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear | torch.nn.Embedding) and not name.endswith(".router")
        if (is_layer or (name.endswith(".experts") and hasattr(module, "gate_up_proj"))) and not keys.is_tower(name):
            kinds[keys.any_layer(layers.usual_name(name))][name] = module
    torch.manual_seed(0)
    for number, kind in enumerate(kind for kind in kinds if only is None or kind in only):
        with contextlib.ExitStack() as undo:
            pairs = {}
            for name, module in kinds[kind].items():
                pairs |= (_change_experts if kind == layers.EXPERTS else _change_layer)(model, name, module, undo)
            want = tiny.log_probabilities(model) - untrained
        got = engine.outcome(_save(base / str(number), model, pairs))
        if isinstance(got, str):  # any other crash may be for want of a GPU
            support = "rejected" if got == "rejected" or "lora/mem_pool.py" in engine.last_words else None
        elif want.norm() < 0.05:
            support = None
        elif (got - served - want).norm() < 0.02 * want.norm():
            support = "embedding" if kind in layers.EMBEDDINGS.values() else "applied"
        else:
            support = "ignored"
        if support not in ("applied", "embedding"):
            seen = got if isinstance(got, str) else f"{(got - served).norm() / want.norm():.2f} of the effect"
            print(f"{base.name}: {kind}: {seen}", file=sys.stderr)
        yield kind, support


def _random(outputs: int, inputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    return 0.15 * torch.randn(RANK, inputs), 0.15 * torch.randn(outputs, RANK)


def _change_layer(model: Any, name: str, layer: Any, undo: contextlib.ExitStack) -> Pairs:
    """The other parts of a layer that SGLang joins get zeros."""
    if isinstance(layer, torch.nn.Embedding):
        a, b = _random(*layer.weight.shape[::-1])
        scale = getattr(layer, "embed_scale", 1)
        undo.enter_context(layer.register_forward_hook(lambda _, given, out: out + scale * (b @ a).T[given[0]]))
        return {name: (a, b)}
    a, b = _random(*layer.weight.shape)
    undo.enter_context(layer.register_forward_hook(lambda _, given, out: out + given[0] @ (b @ a).T))
    (parent, _, leaf), pairs = name.rpartition("."), {}
    for part in next((parts for parts in layers.PACKED.values() if leaf in parts), ()):
        if isinstance(other := getattr(model.get_submodule(parent), part, None), torch.nn.Linear):
            pairs[f"{parent}.{part}"] = tuple(map(torch.zeros_like, _random(*other.weight.shape)))
    return pairs | {name: (a, b)}


def _change_experts(model: Any, name: str, experts: Any, undo: contextlib.ExitStack) -> Pairs:
    gate_up, down = experts.gate_up_proj.data, experts.down_proj.data
    for weight in (gate_up, down):
        undo.callback(weight.copy_, weight.clone())
    if gate_up.shape[2] != model.config.get_text_config().hidden_size:
        gate_up, down = gate_up.mT, down.mT
    gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if model.config.model_type == "gpt_oss" else gate_up.chunk(2, 1)
    pairs = {}
    for part, weights in zip(layers.EXPERT_PARTS, (gate, down, up), strict=True):
        for number, weight in enumerate(weights):
            a, b = pairs[f"{name}.{number}.{part}"] = _random(*weight.shape)
            weight += b @ a
    return pairs


def _save(folder: Path, model: Any, pairs: Pairs) -> Path:
    embeddings = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    tensors = {}
    for name, pair in pairs.items():
        tensors |= zip(keys.lora_keys(name, name in embeddings), pair, strict=True)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


if __name__ == "__main__":
    main(*sys.argv[1:])
