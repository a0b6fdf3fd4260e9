"""A forward pass through the official vLLM's model and GPU LoRA kernels, which Triton's interpreter runs on a CPU.

    python kernels.py REQUEST.json REPLY.json      (in vLLM's interpreter)

Attention and the compiled helpers that route tokens to experts are written in torch here. None reads an adapter.
Latent attention calls `kv_b_proj`, as vLLM does for a prompt.
"""

import itertools
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"
sys.path[0] = str(Path(__file__).parents[2] / "src/servable_lora/engines/vllm/scripts")  # in place of our `vllm.py`

import meta_model

meta_model.import_for_cpu()

import torch
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.config import model as model_config
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.activation import XIELU
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

CPU = torch.device("cpu")
OPTIONS = {
    "dtype": "float16",
    "compilation_config": {"custom_ops": ["none"]},
    "max_num_seqs": 64,
    "max_num_batched_tokens": 64,
}
numbers = itertools.count(1)


def attention(self, query, key, value, *_, **__):
    q, k, v = (
        each.reshape(len(each), heads, -1).transpose(0, 1).float().repeat_interleave(self.num_heads // heads, 0)
        for each, heads in [(query, self.num_heads), (key, self.num_kv_heads), (value, self.num_kv_heads)]
    )
    return attend(q, k, v, self.impl).to(query.dtype)


def attend(q, k, v, impl):
    scores = q @ k.mT * impl.scale
    if cap := getattr(impl, "logits_soft_cap", None):
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if (sinks := getattr(impl, "sinks", None)) is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return (scores.softmax(-1)[..., : q.shape[1]] @ v).transpose(0, 1).flatten(1)


def latent_attention(self, query, latent, positional, *_, **__):
    both = self.kv_b_proj(latent)[0].view(len(query), self.num_heads, -1)
    key, value = both.split([self.qk_nope_head_dim, self.v_head_dim], -1)
    key = torch.cat([key, positional.view(len(query), 1, -1).expand(-1, self.num_heads, -1)], -1)
    return attend(*(each.transpose(0, 1).float() for each in (query, key, value)), self.impl).to(query.dtype)


def gated_delta_rule(mixed, b, a, output, layer_name):
    layer = get_forward_context().no_compile_layers[getattr(layer_name, "value", layer_name)]
    taps = layer.conv1d.weight.float()
    mixed = functional.conv1d(functional.pad(mixed.float().T, (taps.shape[-1] - 1, 0)), taps, groups=len(taps))
    q, k, v = functional.silu(mixed.T).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    repeats = layer.num_v_heads // layer.num_k_heads
    v = v.unflatten(1, (layer.num_v_heads, -1))
    q, k = (
        functional.normalize(x.unflatten(1, (layer.num_k_heads, -1)), dim=-1).repeat_interleave(repeats, 1)
        for x in (q, k)
    )
    decay = (-layer.A_log.exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    beta = b.float().sigmoid()
    state = torch.zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    for n in range(len(v)):
        state *= decay[n, :, None, None]
        state += k[n, :, :, None] * (beta[n, :, None, None] * (v[n, :, None] - k[n, :, None] @ state))
        output[n] = (q[n, :, None] @ state)[:, 0] * layer.head_k_dim**-0.5


def topk_softmax(weights, ids, _, logits, renormalize=False, *__, **___):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def topk_sigmoid(
    weights, ids, _, logits, renormalize=False, e_score_correction_bias=None, routed_scaling_factor=1, **__
):
    scores = logits.float().sigmoid()
    ids.copy_((scores + (0 if e_score_correction_bias is None else e_score_correction_bias)).topk(ids.shape[1]).indices)
    chosen = scores.gather(1, ids.long())
    weights.copy_(routed_scaling_factor * (chosen / chosen.sum(-1, keepdim=True) if renormalize else chosen))


def align(chosen, experts, block, sorted_ids, expert_ids, total, *_, **__):
    """Group the choices by expert, and fill each group up to whole blocks."""
    sorted_ids.fill_(chosen.numel())
    expert_ids.fill_(-1)
    used = 0
    for expert in range(experts):
        places = (chosen.flatten() == expert).nonzero()[:, 0]
        blocks = -(-len(places) // block)
        sorted_ids[used * block : used * block + len(places)] = places
        expert_ids[used : used + blocks] = expert
        used += blocks
    total.fill_(used * block)


def align_by_adapter(chosen, token_slots, experts, block, slots, _, __, sorted_ids, expert_ids, totals, *___):
    for slot in range(slots):
        own = chosen.masked_fill(token_slots[: len(chosen), None] != slot, -1)
        align(own, experts, block, sorted_ids.view(slots, -1)[slot], expert_ids.view(slots, -1)[slot], totals[slot])


def silu_and_mul(output, both):
    gate, up = both.chunk(2, -1)
    output.copy_(functional.silu(gate) * up)


def swigluoai_and_mul(output, both, alpha=1.702, limit=7.0):
    gate = both[..., ::2].clamp(max=limit)
    up = both[..., 1::2].clamp(-limit, limit)
    output.copy_((up + 1) * gate * (alpha * gate).sigmoid())


def log_probabilities(config, worker, tokens, path=None, fused_experts=False):
    number = next(numbers) if path else 0
    requests = {LoRARequest(str(number), number, path, is_3d_lora_weight=fused_experts)} if path else set()
    model = worker._adapter_manager.model
    ids = torch.tensor(tokens)
    try:
        worker.set_active_adapters(requests, LoRAMapping([number] * len(ids), [number] * len(ids), is_prefill=True))
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    else:
        with torch.no_grad(), set_forward_context(None, config, num_tokens=len(ids)):
            embedded = model.embed_input_ids(ids) if config.model_config.is_multimodal_model else None
            hidden = model(input_ids=ids, positions=torch.arange(len(ids)), inputs_embeds=embedded)
            logits = model.compute_logits(hidden)[:-1].float()
        return {"log_probabilities": logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()}
    finally:
        worker.remove_all_adapters()


def run(model, options, tokens, adapters):
    """The base model's result, and then each adapter's. The first also says which LoRA layers were called."""
    with meta_model.configured(model, OPTIONS | options) as config:
        network = get_model(vllm_config=config)
        for activation in (module for module in network.modules() if isinstance(module, XIELU)):
            activation.half()  # it is built in bfloat16, whatever the model's type
        worker = meta_model.with_lora(config, network, CPU)
        manager = worker._adapter_manager
        for layer in manager.modules.values():
            layer.forward = mock.Mock(wraps=layer.forward)
        results = [log_probabilities(config, worker, tokens, **adapter) for adapter in [{}, *adapters]]
        results[0]["called"] = {
            part: layer.forward.called
            for name, layer in manager.modules.items()
            for part in ([name] if name.endswith("experts") else manager.packed_modules.get(name, [name]))
        }
        return results


def main(request, reply):
    type(current_platform).get_punica_wrapper = lambda _: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"
    Attention.forward = attention
    MLAAttention.forward = latent_attention
    QwenGatedDeltaNetAttention.forward_cpu = QwenGatedDeltaNetAttention.forward_cuda
    torch.ops.vllm.qwen_gdn_attention_core = gated_delta_rule
    ops.topk_sigmoid = topk_sigmoid
    model_config._FLOAT16_NOT_SUPPORTED_MODELS.clear()  # at this size they do not overflow
    ops.topk_softmax = topk_softmax
    ops.moe_align_block_size = align
    ops.moe_lora_align_block_size = align_by_adapter
    ops.moe_sum = lambda parts, output: output.copy_(parts.sum(1))
    torch.ops._C.silu_and_mul = silu_and_mul
    torch.ops._C.swigluoai_and_mul = swigluoai_and_mul
    torch.accelerator.current_device_index = lambda: 0  # with which 0.36 looks up a tuned block size
    init_workspace_manager(CPU)
    replies = []
    for job in json.loads(Path(request).read_text()):
        try:
            replies.append(run(**job))
        except Exception:
            replies.append(traceback.format_exc())
    Path(reply).write_text(json.dumps(replies))


main(*sys.argv[1:])
