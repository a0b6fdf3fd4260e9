"""A PEFT model's log-probabilities, scores or vectors on the probe: python probe.py REQUEST.json REPLY.json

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


def log_probabilities(model: Callable[..., Any], token_ids: Sequence[int], device: Any) -> torch.Tensor:
    ids = torch.tensor([token_ids], device=device)
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()


def head_of(model: Any) -> Any:
    return next((module for name, module in model.named_modules() if name.rpartition(".")[2] in HEADS), None)


def scores(model: Any, token_ids: Sequence[int], device: Any, lengths: Sequence[int]) -> torch.Tensor:
    """For the beginnings of these lengths. A decoder's head gives them all in one forward pass."""
    ids, seen = torch.tensor([token_ids], device=device), list[torch.Tensor]()
    with torch.no_grad(), head_of(model).register_forward_hook(lambda _, __, output: seen.append(output[0])):
        for length in lengths:
            model(input_ids=ids[:, :length])
            if seen[0].ndim == 2:
                return seen[0][[length - 1 for length in lengths]].float().flatten().cpu()
    return torch.cat(seen).float().cpu()


def vectors(model: Any, token_ids: Sequence[int], lengths: Sequence[int], pooling: str) -> torch.Tensor:
    """Normalized, for the beginnings of these lengths."""
    found = []
    for length in lengths:
        with torch.no_grad():
            states = model(input_ids=torch.tensor([token_ids[:length]]), output_hidden_states=True).hidden_states[-1][0]
        found.append({"LAST": states[-1], "CLS": states[0], "MEAN": states.float().mean(0)}[pooling].float())
    return torch.nn.functional.normalize(torch.stack(found)).flatten()


def outputs(
    model: Any, token_ids: Sequence[int], device: Any, task: str, lengths: Sequence[int] = (), pooling: str = ""
) -> torch.Tensor:
    if task == "classify":
        return scores(model, token_ids, device, lengths)
    if task == "embed":
        return vectors(model, token_ids, lengths, pooling)
    return log_probabilities(model, token_ids, device)


def record(
    model: Any, adapter: str, token_ids: Sequence[int], device: Any, task: str = "generate", **options: Any
) -> dict[str, Any]:
    """The fields of a `Probe`. It runs the model five times whatever it finds, because ranks must do so together.

    The adapter is switched off through its scale: PEFT's own switch changes which parameters are trained.
    """
    scales = {m: m.scaling[adapter] for m in model.modules() if isinstance(m, LoraLayer) and adapter in m.scaling}

    def at(gain: float) -> torch.Tensor:
        try:
            for layer, scale in scales.items():
                layer.scaling[adapter] = scale * gain
            return outputs(model, token_ids, device, task, **options)
        finally:
            for layer, scale in scales.items():
                layer.scaling[adapter] = scale

    base, trained = at(0.0), at(1.0)
    gain, amplified = 1.0, trained
    strong = STRONG if task == "generate" else STRONG_SHARE * base.square().mean().sqrt().nan_to_num(1.0).item()
    for _ in range(3):
        effect = (amplified - base).square().mean().sqrt().nan_to_num(strong).item()
        gain = min(max(gain * min(strong / max(effect, 1e-9), 32.0), 1.0), MAX_GAIN)
        amplified = at(gain)
    return {
        "token_ids": list(token_ids),
        "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
        "base": base.tolist(),
        "trained": trained.tolist(),
        "gain": gain,
        "amplified": amplified.tolist() if gain > 1 else None,
        "task": task,
    }


def _load_base(request: dict[str, Any], as_saved: bool) -> Any:
    import transformers

    options = {"trust_remote_code": request["trust_remote_code"], "local_files_only": True}
    config = transformers.AutoConfig.from_pretrained(request["base"], **options)
    usual = {"classify": "AutoModelForSequenceClassification", "embed": "AutoModel"}.get(request["task"])
    saved_class = getattr(transformers, usual or (config.architectures or ["-"])[0], None) if as_saved else None
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    model_class = saved_class or transformers.AutoModelForCausalLM
    return model_class.from_pretrained(request["base"], **options, **{keyword: getattr(torch, request["dtype"])})


def _probe_saved(base: Any, path: str, request: dict[str, Any]) -> dict[str, Any]:
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
    from peft.utils import load_peft_weights

    config = PeftConfig.from_pretrained(path)
    config.init_lora_weights = True  # any other could change the base, which the next adapter shares
    tensors = load_peft_weights(path, device="cpu")
    saved = {key: tensor for key, tensor in tensors.items() if ".lora_" in key}
    if request["task"] != "generate":  # PEFT would keep the base model's number of labels, and add no bias
        config.task_type = config.modules_to_save = None
        head = {key.split(".")[-1]: tensors[key].to(base.dtype) for key in tensors if key.split(".")[-2] in HEADS}
        for name in ("weight", "bias") if head else ():
            setattr(head_of(base), name, torch.nn.Parameter(head[name]) if name in head else None)
    model = get_peft_model(base, config)
    try:
        set_peft_model_state_dict(model, dict(saved))
        held = get_peft_model_state_dict(model, save_embedding_layers=False)
        # PEFT drops misnamed tensors as silently as vLLM does, and the two would then agree on a wrong model.
        if lost := [k for k in saved if k not in held or not torch.equal(held[k].float(), saved[k].float())]:
            raise ValueError(f"PEFT did not apply {len(lost)} of the {len(saved)} tensors")
        options = {name: request[name] for name in ("task", "lengths", "pooling")}
        return record(model.eval(), "default", request["token_ids"], "cpu", **options)
    finally:
        model.unload()


def main(request_file: str, reply_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    replies: dict[str, Any] = {}
    for as_saved in (True, False):  # a multimodal model may have been trained as its text-only class
        if paths := [path for path in request["adapters"] if not isinstance(replies.get(path), dict)]:
            base = None
            for path in paths:
                try:
                    base = _load_base(request, as_saved) if base is None else base
                    replies[path] = _probe_saved(base, path, request)
                except Exception as error:
                    replies.setdefault(path, str(error).strip().partition("\n")[0][:200] or type(error).__name__)
    Path(reply_file).write_text(json.dumps(replies))


if __name__ == "__main__":
    main(*sys.argv[1:])
