"""Compute a PEFT model's log-probabilities, scores or vectors on the probe: python probe.py REQUEST.json REPLY.json

The callback calls `record` on the live model. As a program, it loads a base model and saved adapters, and can also
score the answers of the user's chats.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

STRONG = 1.5  # the effect to amplify to, in nats: well above bfloat16's rounding, and still far from chaos
STRONG_SHARE = 0.5  # the same for scores and vectors, as a share of their size
MAX_GAIN = 4096.0
HEADS = ("score", "classifier", "v_head")
LIKELIEST = 5  # tokens at each position


def predictions(
    model: Callable[..., Any], token_ids: Sequence[int], device: torch.device | str, first: int = 1
) -> torch.Tensor:
    """Return the log-probability of every token of the vocabulary, at each position from `first`."""
    ids = torch.tensor([token_ids], device=device)
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0, first - 1 : -1]
    return logits.float().log_softmax(-1).cpu()


def at_tokens(predicted: torch.Tensor, token_ids: Sequence[int]) -> torch.Tensor:
    """Return the log-probability of each of the text's last tokens."""
    next_tokens = torch.tensor(token_ids[-len(predicted) :])
    return predicted.gather(1, next_tokens[:, None])[:, 0]


def likeliest(sides: dict[str, torch.Tensor], also: Sequence[int] = ()) -> dict[str, Any]:
    """Return the fields of a `Likeliest`, from each side's predictions. `also` has one more token for each position."""
    below_top = [sides[name] - sides[name].amax(-1, keepdim=True) for name in ("base", "trained")]
    ids = torch.maximum(*below_top).topk(LIKELIEST).indices
    if also:
        ids = torch.cat([ids, torch.tensor(also)[:, None]], dim=1)

    fields: dict[str, Any] = {"ids": ids.flatten().tolist()}
    for name, predicted in sides.items():
        values = predicted.gather(1, ids).nan_to_num().flatten().tolist()
        fields[name] = [round(value, 5) for value in values]
    return fields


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
    return predictions(model, token_ids, device)


@contextlib.contextmanager
def scaled(model: Any, adapter: str, gain: float) -> Iterator[None]:
    """Multiply the adapter's update by `gain`."""
    scales = {}
    for module in model.modules():
        if isinstance(module, LoraLayer) and adapter in module.scaling:
            scales[module] = module.scaling[adapter]
    try:
        for layer, scale in scales.items():
            layer.scaling[adapter] = scale * gain
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[adapter] = scale


def record(
    model: Any,
    adapter: str,
    token_ids: Sequence[int],
    device: torch.device | str,
    task: str = "generate",
    base_output: torch.Tensor | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the fields of a `Probe`.

    It runs the model five times whatever it finds, because all ranks must do so together. The adapter is switched off
    through its scale, because PEFT's own switch changes which parameters are trained. Where that would not
    give the base model, as with DoRA, the caller brings `base_output`.
    """

    def outputs_at(gain: float) -> torch.Tensor:
        with scaled(model, adapter, gain):
            return outputs(model, token_ids, device, task, **options)

    def values_of(output: torch.Tensor) -> torch.Tensor:
        return at_tokens(output, token_ids) if task == "generate" else output

    if base_output is None:
        base_output = outputs_at(0.0)
    trained_output = outputs_at(1.0)
    base = values_of(base_output)
    trained = values_of(trained_output)

    strong = STRONG
    if task != "generate":
        strong = STRONG_SHARE * _root_mean_square(base, if_nan=1.0)

    gain = 1.0
    amplified = trained
    for _ in range(3):
        effect = _root_mean_square(amplified - base, if_nan=strong)
        factor = min(strong / max(effect, 1e-9), 32.0)
        gain = min(max(gain * factor, 1.0), MAX_GAIN)
        amplified = values_of(outputs_at(gain))

    return {
        "token_ids": list(token_ids),
        "dtype": str(next(model.parameters()).dtype).removeprefix("torch."),
        "base": base.tolist(),
        "trained": trained.tolist(),
        "gain": gain,
        "amplified": amplified.tolist() if gain > 1 else None,
        "task": task,
        "likeliest": likeliest({"base": base_output, "trained": trained_output}) if task == "generate" else None,
    }


def _root_mean_square(values: torch.Tensor, if_nan: float) -> float:
    return values.square().mean().sqrt().nan_to_num(if_nan).item()


def _place(request: dict[str, Any]) -> tuple[str, torch.dtype]:
    """Return the device and the type for the model: the freest GPU if that is allowed and has room, or else the CPU."""
    rooms = [("cpu", request["free_memory"])]
    if request["may_use_gpu"] and torch.cuda.is_available():
        free = {f"cuda:{number}": torch.cuda.mem_get_info(number)[0] for number in range(torch.cuda.device_count())}
        rooms.insert(0, max(free.items(), key=lambda room: room[1]))

    for device, room in rooms:
        for dtype in (torch.float32, torch.bfloat16):
            if 1.3 * dtype.itemsize * request["parameters"] <= room:
                return device, dtype
    raise MemoryError("the base model does not fit in this machine's free memory")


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
    device, options[dtype_keyword] = _place(request)
    if device != "cpu":
        options["device_map"] = {"": device}
    return model_class.from_pretrained(request["base"], **options)


def _probe_saved(base: Any, path: str, request: dict[str, Any]) -> dict[str, Any]:
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
    from peft.utils import load_peft_weights

    config = PeftConfig.from_pretrained(path)
    config.init_lora_weights = True  # any other could change the base, which the next adapter shares
    tensors = load_peft_weights(path, device="cpu")
    saved = {key: tensor for key, tensor in tensors.items() if ".lora_" in key}
    to_load = saved
    if request["whole_adapter"]:
        to_load = tensors
        _resize_embeddings(base, tensors)
    if request["task"] != "generate":  # PEFT would keep the base model's number of labels, and add no bias
        config.task_type = None
        config.modules_to_save = None
        _load_head(base, tensors)

    model = get_peft_model(base, config)
    try:
        set_peft_model_state_dict(model, dict(to_load))
        held = get_peft_model_state_dict(model, save_embedding_layers=False)
        # PEFT drops misnamed tensors as silently as vLLM does, and the two would then agree on a wrong model.
        lost = []
        for key, tensor in saved.items():
            if key not in held or not torch.equal(held[key].float().cpu(), tensor.float()):
                lost.append(key)
        if lost:
            raise ValueError(f"PEFT did not apply {len(lost)} of the {len(saved)} tensors")

        return _results(model.eval(), request)
    finally:
        model.unload()


def _resize_embeddings(base: Any, tensors: dict[str, torch.Tensor]) -> None:
    for key, tensor in tensors.items():
        if ".lora_" not in key and key.replace(".base_layer", "").endswith(("embed_tokens.weight", "lm_head.weight")):
            base.resize_token_embeddings(len(tensor))


def _results(model: Any, request: dict[str, Any]) -> dict[str, Any]:
    results: dict[str, Any] = {"probe": None, "chats": []}
    ids = request["token_ids"]
    if ids:
        options = {name: request[name] for name in ("task", "lengths", "pooling")}
        if request["whole_adapter"]:
            with model.disable_adapter():
                options["base_output"] = predictions(model, ids, model.device)
        results["probe"] = record(model, "default", ids, model.device, **options)
    for chat in request["chats"]:
        results["chats"].append(_score_chat(model, chat, request))
    return results


def _score_chat(model: Any, chat: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `ScoredChat`. A chat without an answer gets the trained model's own."""
    prompt = chat["prompt"]
    fields: dict[str, Any] = {"prompt_length": len(prompt)}
    answer = chat["answer"]
    if chat["is_shown"] or not answer:
        generated = _generate(model, prompt, request)
        answer = answer or generated
    if chat["is_shown"]:
        with model.disable_adapter():
            base_answer = _generate(model, prompt, request)
        for name, tokens in [("base_answer", base_answer), ("trained_answer", generated)]:
            fields[name] = [token for token in tokens if token not in request["stop_ids"]]

    ids = prompt + answer
    sides = {"trained": predictions(model, ids, model.device, len(prompt))}
    with model.disable_adapter():
        sides["base"] = predictions(model, ids, model.device, len(prompt))
        if model.dtype == torch.float32 and chat["is_shown"]:
            with torch.autocast(model.device.type, torch.bfloat16):
                sides["rounded"] = predictions(model, ids, model.device, len(prompt))
    return fields | {"token_ids": ids, "likeliest": likeliest(sides, also=answer)}


def _generate(model: Any, prompt: list[int], request: dict[str, Any]) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    stop_ids = request["stop_ids"] or None
    generated = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=request["answer_tokens"],
        eos_token_id=stop_ids,
    )
    return list(generated[0, len(prompt) :].tolist())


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
