"""Random changes to a sound set-up, one thing at a time. Each gives a few words that say what it did."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

RENAMES = [
    *[("base_model.model.", new) for new in ("", "module.base_model.model.", "base_model.model.base_model.model.")],
    *[("layers.", new) for new in ("layers.1", "_orig_mod.layers.", "language_model.layers.", "h.")],
    *[("layers.0", "layers.1"), ("_proj", "_projection"), ("q_proj", "o_proj"), ("gate_proj", "up_proj")],
    *[("self_attn", "attn"), ("lora_A", "lora_B"), ("lora_B", "lora_b"), (".weight", ".default.weight")],
]
VALUES = {
    "doubled": lambda t: 2 * t,
    "zeroed": torch.zeros_like,
    "transposed": lambda t: t.T,
    "flattened": torch.flatten,
    "emptied": lambda t: t[:0],
    "a row less": lambda t: t[1:],
    "a column less": lambda t: t[:, 1:],
    "twice the rows": lambda t: torch.cat([t, t]),
    "a third axis": lambda t: t[None],
    "in float64": torch.Tensor.double,
    "in float16": torch.Tensor.half,
    "as integers": lambda t: (100 * t).int(),
}
FIELDS = {
    "r": [3, 14, 7.0, "7", 0, None],
    "lora_alpha": [7, 28.5, -14, 0, "14", None],
    "use_rslora": [True, None, "false", 1],
    "use_dora": [True, None, "false"],
    "rank_pattern": [{"q_proj": 3}, {"q_proj": 7}, {"absent": 3}, None, []],
    "alpha_pattern": [{"q_proj": 3}, {r"layers\.1\..*": 50}, {"^q_proj": 3}, {"proj": 3}, {"mlp.up_proj": 1}, None],
    "target_modules": [["q_proj"], "all-linear", ".*_proj", ["lm_head"], [], None, "q_proj"],
    "exclude_modules": [["q_proj"], ".*mlp.*", ["absent"]],
    "layers_to_transform": [[0], 1, [0, 1]],
    "modules_to_save": [["lm_head"], [], ["score"]],
    "bias": ["all", "lora_only", None],
    "lora_bias": [True, None],
    "init_lora_weights": ["pissa", "olora", "gaussian", "loftq", False, "novel"],
    "fan_in_fan_out": [True],
    "lora_dropout": [0.5, None],
    "task_type": ["SEQ_CLS", "SEQ_2_SEQ_LM", None],
    "peft_type": ["IA3", "lora", None],
    "layer_replication": [[[0, 2], [0, 2]]],
    "trainable_token_indices": [[40], []],
    "alora_invocation_tokens": [[47]],
    "target_parameters": [["mlp.up_proj.weight"]],
    "inference_mode": [False],
    "ensure_weight_tying": [True],
    "vllm_lora_scaling_factor": [1.0, None],
    "a_future_field": [True, 0.5, None, []],
}
BASE_FIELDS = {
    "rms_norm_eps": [1e-2],
    "hidden_act": ["gelu"],
    "rope_parameters": [{"rope_type": "default", "rope_theta": 50.0}, {"rope_type": "linear", "factor": 4.0}],
    "rope_scaling": [{"rope_type": "linear", "factor": 4.0}],
    "partial_rotary_factor": [0.5],
    "num_hidden_layers": [1],
    "num_key_value_heads": [2],
    "tie_word_embeddings": [True],
    "attention_bias": [True],
    "sliding_window": [4],
    "logit_scale": [2.0],
    "is_causal": [False],
    "architectures": [["MistralForCausalLM"], ["GemmaForCausalLM"]],
    "vocab_size": [258],
    "quantization_config": [{"quant_method": "fp8"}],
    "eos_token_id": [0],
    "dtype": ["float16"],
    "attention_dropout": [0.5],
    "max_position_embeddings": [512],
}
FLAGS = [
    *("--max-lora-rank 1", "--max-lora-rank 8", "--max-lora-rank 256", "--max-loras 3", "--no-enable-lora"),
    *("--lora-target-modules qkv_proj o_proj", "--lora-target-modules qkv_proj o_proj gate_up_proj down_proj"),
    *("--load-format dummy", "--load-format safetensors", "--load-format pt", "--config-format mistral"),
    *("--model-impl transformers", "--model-impl vllm", "--runner pooling", "--convert embed", "--fully-sharded-loras"),
    *("--hf-overrides.rms_norm_eps 0.1", "--hf-overrides.use_cache false", "--hf-overrides.num_hidden_layers 1"),
    *("--chat-template '{{ messages[0].content }}'", "--chat-template-content-format openai", "--tokenizer-mode slow"),
    *("--chat-template-content-format string", "--skip-tokenizer-init", "--generation-config vllm", "--seed 7"),
    *("--no-enable-prefix-caching", "--block-size 64", "--served-model-name checkpoint-4", "--max-lora-ranks 8"),
    *("--override-generation-config '{\"temperature\": 0.1}'", "--default-chat-template-kwargs '{\"unused\": 1}'"),
    *("--specialize-active-lora", "--max-cpu-loras 2", "--disable-sliding-window", "--enable-prompt-embeds"),
]


def a_tensor(random, adapter):
    tensors = adapter.tensors
    key = random.choice(sorted(tensors))
    module = key.partition(".lora_")[0]
    layer = key.partition(".mlp")[0].partition(".self_attn")[0]
    part = random.choice([key, module, module, layer, module.rpartition(".")[2]])
    chosen = [name for name in tensors if part in name]
    kind = random.choice(["removed", "renamed", "renamed", "values", "values", "added"])
    if kind == "removed":
        adapter.put(dict.fromkeys(chosen))
    elif kind == "renamed":
        old, new = kind = random.choice(RENAMES)
        adapter.put(dict.fromkeys(chosen) | {name.replace(old, new, 1): tensors[name] for name in chosen})
    elif kind == "values":
        kind = random.choice(list(VALUES))
        adapter.put({name: VALUES[kind](tensors[name]) for name in chosen})
    else:
        part = random.choice(["lora_magnitude_vector", "lora_B.bias", "base_layer.weight", "weight"])
        adapter.put({f"{module}.{part}": torch.ones(64)})
    return f"{part}: {kind}"


def _a_field(random, path, choices):
    fields = json.loads(path.read_text())
    name = random.choice(list(choices))
    fields[name] = random.choice(choices[name])
    if random.random() < 0.15:
        del fields[name]
    path.write_text(json.dumps(fields))
    return f"{path.name}: {name} = {fields.get(name, 'removed')}"


def a_config_field(random, adapter):
    return _a_field(random, adapter.path / "adapter_config.json", FIELDS)


def a_base_file(random, base):
    kind = random.choice(["weights", "weights", "config", "config", "config", "tokenizer"])
    if kind == "config":
        return _a_field(random, base / "config.json", BASE_FIELDS)
    if kind == "weights":
        weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
        name = random.choice(sorted(weights))
        size = random.choice([0.003, 0.1, None])
        tensor = weights.pop(name)
        weights |= {name: (tensor + size * torch.randn(tensor.shape)).to(tensor.dtype)} if size else {}
        save_file(weights, base / "model.safetensors", {"format": "pt"})
        return f"{name}: {f'noise of {size}' if size else 'removed'}"
    file, old, new = random.choice(
        [
            ("chat_template.jinja", "assistant", "model"),
            ("chat_template.jinja", "{% for", "{% if tools %}Tools.{% endif %}{% for"),
            ("chat_template.jinja", tiny.CHAT_TEMPLATE, ""),
            ("tokenizer.json", '"W": ', '"WW": '),
            ("tokenizer.json", '"normalizer": null', '"normalizer": {"type": "Lowercase"}'),
            ("tokenizer.json", '"model"', ""),
            ("tokenizer_config.json", '"eos_token": "</s>"', '"eos_token": "<pad>"'),
            ("generation_config.json", '"eos_token_id": 2', '"eos_token_id": 0'),
        ]
    )
    text = (base / file).read_text()
    assert old in text
    (base / file).write_text(text.replace(old, new))
    return f"{file}: {old[:30]} to {new}"
