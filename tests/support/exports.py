"""Merged, quantized and converted models, as other tools write them."""

import json
import subprocess

import gguf
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import systems, tiny


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def merged(base, adapter, out, dtype=torch.bfloat16, *, times=1, **loading):
    """As PEFT's `merge_and_unload` gives it."""
    model = tiny.load(base, dtype, **loading)
    for _ in range(times):
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return save(model, base, out)


def save(model, tokenizer_folder, out):
    model.save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(out)
    return out


def bitsandbytes_config(bits, **options):
    if bits == 8:
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | options)


def with_bitsandbytes(folder, out, bits, **options):
    config = bitsandbytes_config(bits, **options)
    return save(tiny.load(folder, torch.bfloat16, quantization_config=config, device_map="cpu"), folder, out)


def with_llm_compressor(folder, out, schemes):
    """Return a folder for each scheme. `AWQ`, `GPTQ` and `SmoothQuant` stand for those methods."""
    command = [systems.python_of("compressor"), "-m", "tests.support.compressing", folder, out, *schemes]
    log = out.with_suffix(".log")
    systems.finish(systems.start(command, log), log)
    return {scheme: out / scheme for scheme in schemes}


def _interleaved(weight, head_size):
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _gguf_name(key, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    return names.get_name(key, try_suffixes=(".weight",))


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def as_gguf(folder, out, *, interleave=True, splitting="gpt-2", change=lambda writer: None):
    """Write a Llama in float32, as llama.cpp's converter does. conda-forge's package lacks that converter."""
    config = transformers.AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_tokenizer(writer, folder, splitting)
    change(writer)  # a setting that is given again replaces the earlier one

    for key, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if interleave and key.endswith(("q_proj.weight", "k_proj.weight")):
            values = _interleaved(values, config.head_dim)
        writer.add_tensor(_gguf_name(key, config), values)
    _finish(writer)
    return out


def _add_tokenizer(writer, folder, splitting):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    kinds = [gguf.TokenType.NORMAL] * len(tokenizer)
    for token_id in tokenizer.added_tokens_decoder:
        kinds[token_id] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["no merge"])  # llama.cpp needs one
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def as_gguf_adapter(base, adapter, out, leave_out="no such module"):
    """As llama.cpp's converter writes it, which takes lora_alpha as it is, whatever else the config says."""
    config = transformers.AutoConfig.from_pretrained(base)
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"])
    for key, tensor in load_file(adapter / "adapter_model.safetensors").items():
        module, _, side = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        values = tensor.float().numpy()
        if side == "lora_B" and module.endswith(("q_proj", "k_proj")):
            values = _interleaved(values, config.head_dim)
        if leave_out not in module:
            writer.add_tensor(f"{_gguf_name(f'{module}.weight', config)}.{side.lower()}", values)
    _finish(writer)
    return out


def quantized_gguf(source, kind):
    """By llama.cpp's own tool."""
    out = source.with_name(f"{source.stem}-{kind}.gguf")
    subprocess.run([systems.program("llama-quantize"), source, out, kind, "2"], check=True, capture_output=True)
    return out
