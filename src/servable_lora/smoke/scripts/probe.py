"""Compute a PEFT model's log-probabilities, scores or vectors on the probe: python probe.py REQUEST.json REPLY.json

The callback calls `record` on the live model. As a program, it loads a base and saved adapters on the CPU.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

STRONG = 1.5  # the effect to amplify to, in nats: well above bfloat16's rounding, and still far from chaos
STRONG_SHARE = 0.5  # the same for scores and vectors, as a share of their size
MAX_GAIN = 4096.0
HEADS = ("score", "classifier", "v_head")


def log_probabilities(model: Callable[..., Any], token_ids: Sequence[int], device: torch.device | str) -> torch.Tensor:
    ids = torch.tensor([token_ids], device=device)
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0, :-1]
    next_tokens = ids[0, 1:, None]
    return logits.float().log_softmax(-1).gather(1, next_tokens)[:, 0].cpu()


def head_of(model: Any) -> Any:
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in HEADS:
            return module
    return None


def scores(model: Any, token_ids: Sequence[int], device: torch.device | str, lengths: Sequence[int]) -> torch.Tensor:
    """Return the scores of the prefixes of these lengths. A decoder's head gives them all in one forward pass."""
    ids = torch.tensor([token_ids], device=device)
    head_outputs: list[torch.Tensor] = []

    def keep_output(_module: object, _inputs: object, output: torch.Tensor) -> None:
        head_outputs.append(output[0])

    with torch.no_grad(), head_of(model).register_forward_hook(keep_output):
        for length in lengths:
            model(input_ids=ids[:, :length])
            scores_every_token = head_outputs[0].ndim == 2
            if scores_every_token:
                last_positions = [length - 1 for length in lengths]
                return head_outputs[0][last_positions].float().flatten().cpu()
    return torch.cat(head_outputs).float().cpu()


def vectors(model: Any, token_ids: Sequence[int], lengths: Sequence[int], pooling: str) -> torch.Tensor:
    """Return the normalized vectors of the prefixes of these lengths."""
    pooled = []
    for length in lengths:
        ids = torch.tensor([token_ids[:length]])
        with torch.no_grad():
            states = model(input_ids=ids, output_hidden_states=True).hidden_states[-1][0]
        by_pooling = {"LAST": states[-1], "CLS": states[0], "MEAN": states.float().mean(0)}
        pooled.append(by_pooling[pooling].float())
    return torch.nn.functional.normalize(torch.stack(pooled)).flatten()


def outputs(
    model: Any,
    token_ids: Sequence[int],
    device: torch.device | str,
    task: str,
    lengths: Sequence[int] = (),
    pooling: str = "",
) -> torch.Tensor:
    if task == "classify":
        return scores(model, token_ids, device, lengths)
    if task == "embed":
        return vectors(model, token_ids, lengths, pooling)
    return log_probabilities(model, token_ids, device)


def record(
    model: Any,
    adapter: str,
    token_ids: Sequence[int],
    device: torch.device | str,
    task: str = "generate",
    **options: Any,
) -> dict[str, Any]:
    """Return the fields of a `Probe`.

    It runs the model five times whatever it finds, because all ranks must do so together. The adapter is switched off
    through its scale, because PEFT's own switch changes which parameters are trained.
    """
    scales = {}
    for module in model.modules():
        if isinstance(module, LoraLayer) and adapter in module.scaling:
            scales[module] = module.scaling[adapter]

    def outputs_at(gain: float) -> torch.Tensor:
        try:
            for layer, scale in scales.items():
                layer.scaling[adapter] = scale * gain
            return outputs(model, token_ids, device, task, **options)
        finally:
            for layer, scale in scales.items():
                layer.scaling[adapter] = scale

    base = outputs_at(0.0)
    trained = outputs_at(1.0)

    strong = STRONG
    if task != "generate":
        strong = STRONG_SHARE * _root_mean_square(base, if_nan=1.0)

    gain = 1.0
    amplified = trained
    for _ in range(3):
        effect = _root_mean_square(amplified - base, if_nan=strong)
        factor = min(strong / max(effect, 1e-9), 32.0)
        gain = min(max(gain * factor, 1.0), MAX_GAIN)
        amplified = outputs_at(gain)

    return {
        "token_ids": list(token_ids),
        "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
        "base": base.tolist(),
        "trained": trained.tolist(),
        "gain": gain,
        "amplified": amplified.tolist() if gain > 1 else None,
        "task": task,
    }


def _root_mean_square(values: torch.Tensor, if_nan: float) -> float:
    return values.square().mean().sqrt().nan_to_num(if_nan).item()


def _load_base(request: dict[str, Any], as_saved: bool) -> Any:
    import transformers

    options = {"trust_remote_code": request["trust_remote_code"], "local_files_only": True}
    config = transformers.AutoConfig.from_pretrained(request["base"], **options)

    saved_class = None
    if as_saved:
        task_classes = {"classify": "AutoModelForSequenceClassification", "embed": "AutoModel"}
        class_name = task_classes.get(request["task"])
        if class_name is None and config.architectures:
            class_name = config.architectures[0]
        if class_name is not None:
            saved_class = getattr(transformers, class_name, None)
    model_class = saved_class or transformers.AutoModelForCausalLM

    dtype_keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    options[dtype_keyword] = getattr(torch, request["dtype"])
    return model_class.from_pretrained(request["base"], **options)


def _probe_saved(base: Any, path: str, request: dict[str, Any]) -> dict[str, Any]:
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
    from peft.utils import load_peft_weights

    config = PeftConfig.from_pretrained(path)
    config.init_lora_weights = True  # any other could change the base, which the next adapter shares
    tensors = load_peft_weights(path, device="cpu")
    saved = {key: tensor for key, tensor in tensors.items() if ".lora_" in key}
    if request["task"] != "generate":  # PEFT would keep the base model's number of labels, and add no bias
        config.task_type = None
        config.modules_to_save = None
        _load_head(base, tensors)

    model = get_peft_model(base, config)
    try:
        set_peft_model_state_dict(model, dict(saved))
        held = get_peft_model_state_dict(model, save_embedding_layers=False)
        # PEFT drops misnamed tensors as silently as vLLM does, and the two would then agree on a wrong model.
        lost = []
        for key, tensor in saved.items():
            if key not in held or not torch.equal(held[key].float(), tensor.float()):
                lost.append(key)
        if lost:
            raise ValueError(f"PEFT did not apply {len(lost)} of the {len(saved)} tensors")

        options = {name: request[name] for name in ("task", "lengths", "pooling")}
        return record(model.eval(), "default", request["token_ids"], "cpu", **options)
    finally:
        model.unload()


def _load_head(base: Any, tensors: dict[str, torch.Tensor]) -> None:
    """Give the base model the weight and bias of the adapter's head, if the adapter has one."""
    head = {}
    for key, tensor in tensors.items():
        parts = key.split(".")
        if parts[-2] in HEADS:
            head[parts[-1]] = tensor.to(base.dtype)
    if not head:
        return

    for name in ("weight", "bias"):
        parameter = torch.nn.Parameter(head[name]) if name in head else None
        setattr(head_of(base), name, parameter)


def main(request_file: str, reply_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    replies: dict[str, Any] = {}
    for as_saved in (True, False):  # a multimodal model may have been trained as its text-only class
        remaining = [path for path in request["adapters"] if not isinstance(replies.get(path), dict)]
        base = None
        for path in remaining:
            try:
                if base is None:
                    base = _load_base(request, as_saved)
                replies[path] = _probe_saved(base, path, request)
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                replies.setdefault(path, first_line[:200] or type(error).__name__)
    Path(reply_file).write_text(json.dumps(replies))


if __name__ == "__main__":
    main(*sys.argv[1:])
