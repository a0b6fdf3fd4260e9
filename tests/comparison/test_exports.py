"""`compare` with the files that other tools write."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from servable_lora import UsageError, compare, fix
from servable_lora.artifacts.base_model import read_entries
from servable_lora.cli import app
from servable_lora.comparison.exports.quantized import read_matrices
from tests.support import adapters, exports, systems, tiny
from tests.support.fuzzing import ROUNDS
from tests.support.stages import assert_differs, assert_same, differing, row_of, stage

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
"""Every quantization has blocks that fit these."""
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.save_base(tmp_path_factory.mktemp("base"), **SIZES)
    edit_weights(folder, lambda key, tensor: tensor + 0.1 * torch.randn_like(tensor) if "norm" in key else tensor)
    return folder


@pytest.fixture(scope="module")
def strong(base, tmp_path_factory):
    return adapters.save_adapter(base, tmp_path_factory.mktemp("strong")).path


@pytest.fixture(scope="module")
def weak(base, tmp_path_factory):
    return adapters.save_adapter(base, tmp_path_factory.mktemp("weak"), lora_alpha=0.01).path


@pytest.fixture(scope="module")
def faithful(base, strong, tmp_path_factory):
    return exports.merged(base, strong, tmp_path_factory.mktemp("faithful"))


@pytest.fixture
def export(faithful, tmp_path):
    return shutil.copytree(faithful, tmp_path / "export")


def edit_weights(folder, change):
    tensors = {key: change(key, tensor.clone()) for key, tensor in load_file(folder / "model.safetensors").items()}
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def test_a_faithful_merge_is_the_same_and_needs_no_torch(strong, faithful):
    code = "import sys; from servable_lora.cli import app; sys.modules['torch'] = None; app()"
    command = [sys.executable, "-c", code, "compare", strong, "--with", faithful, "--json"]
    (row,) = json.loads(subprocess.check_output(command))["adapters"]
    assert [each["name"] for each in row["stages"]] == ["text", "tokens", "base", "adapter", "sampling", "stop"]
    assert {each["result"] for each in row["stages"]} == {"same"}
    assert row["kept"] == pytest.approx(1, abs=0.01)
    assert row["evidence"] == "weights"


@pytest.mark.parametrize(
    "lora",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 3}},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"trainable_token_indices": [5, 9]},
        {"init_lora_weights": "pissa"},
    ],
    ids=lambda lora: next(iter(lora)),
)
def test_what_peft_merges_is_the_same_whatever_an_engine_would_say_of_the_adapter(base, lora, tmp_path):
    model = tiny.lora_model(base, **lora)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    assert_same(row_of(tmp_path / "adapter", exports.save(model.merge_and_unload(), base, tmp_path / "merged")))
    assert "adapter" in differing(row_of(tmp_path / "adapter", base))


@pytest.mark.parametrize(
    ("kind", "settings", "targets"),
    [
        ("qwen3", {"tie_word_embeddings": True}, {}),
        ("gemma3_text", {}, {}),
        ("phi3", {}, {}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
            {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"], "lora_dropout": 0},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_architectures(kind, settings, targets, tmp_path):
    base = tiny.save_base(tmp_path / "base", kind, **settings)
    adapter = adapters.save_adapter(base, tmp_path / "adapter", **targets).path
    assert_same(row_of(adapter, exports.merged(base, adapter, tmp_path / "merged")))
    assert_differs(row_of(adapter, base), "adapter")


def test_our_own_merge_keeps_a_weak_update_that_bfloat16_loses(base, weak, tmp_path):
    row = row_of(weak, exports.merged(base, weak, tmp_path / "lossy"))
    assert_differs(row, "adapter")
    assert row.kept < 0.5

    fix(weak, out=tmp_path / "ours", merge=True)
    assert_same(row_of(weak, tmp_path / "ours"))


@pytest.mark.parametrize(("times", "words"), [(0, "Next to nothing"), (2, "applied twice")])
def test_a_missing_or_doubled_update(base, strong, times, words, tmp_path):
    row = row_of(strong, exports.merged(base, strong, tmp_path, times=times))
    assert_differs(row, "adapter")
    assert row.kept == pytest.approx(times, abs=0.01)
    assert words in row.findings[0].message


def test_an_update_that_one_module_lacks(base, strong, export):
    original = load_file(base / "model.safetensors")
    lost = "model.layers.1.self_attn.k_proj.weight"
    edit_weights(export, lambda key, tensor: original[key] if key == lost else tensor)
    row = row_of(strong, export)
    assert_differs(row, "adapter")
    assert lost in row.findings[0].message


def test_a_second_adapter_in_the_merge(base, strong, faithful, tmp_path):
    model = get_peft_model(tiny.load(faithful), tiny.lora_config())
    second = adapters.nudged(model).merge_and_unload()
    assert_differs(row_of(strong, exports.save(second, base, tmp_path)), "adapter")


def test_a_merge_into_another_base_still_shows_its_update(base, strong, tmp_path):
    other = shutil.copytree(base, tmp_path / "other")
    edit_weights(other, lambda key, tensor: tensor + 0.02 * tensor.std() * torch.randn_like(tensor))
    merged = exports.merged(other, strong, tmp_path / "merged")
    row = row_of(strong, merged)
    assert_differs(row, "base")
    assert row.kept == pytest.approx(1, abs=0.02)
    assert_differs(row_of(strong, exports.with_bitsandbytes(merged, tmp_path / "4-bit", 4)), "base")


def test_8_bits_do_not_hide_a_base_that_differs_only_in_its_linear_layers(base, weak, tmp_path):
    other = shutil.copytree(base, tmp_path / "other")
    edit_weights(other, lambda key, tensor: tensor + 0.03 * tensor.std() * torch.randn_like(tensor) * ("proj" in key))
    merged = exports.merged(other, weak, tmp_path / "merged")
    assert differing(row_of(weak, exports.with_bitsandbytes(merged, tmp_path / "8-bit", 8)))[0] == "base"
    in_gguf = exports.quantized_gguf(exports.as_gguf(merged, tmp_path / "model.gguf"), "Q8_0")
    assert differing(row_of(weak, in_gguf))[0] == "base"


def test_a_published_config_and_a_padded_embedding_change_as_they_are_saved(tmp_path):
    base = tiny.save_base(tmp_path / "base", "qwen2", vocab_size=320, tie_word_embeddings=True)
    exports.edit_json(base / "config.json", sliding_window=32768, use_sliding_window=False)
    adapter = adapters.save_adapter(base, tmp_path / "adapter").path
    model = PeftModel.from_pretrained(tiny.load(base), adapter).merge_and_unload()
    model.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained(base)))
    merged = exports.save(model, base, tmp_path / "merged")
    assert_same(row_of(adapter, merged))

    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    assert_differs(row_of(adapter, exports.save(model, base, merged)), "base")


def test_a_chat_that_the_template_refuses_is_named(base, strong, faithful, tmp_path):
    adapter = shutil.copytree(strong, tmp_path / "adapter")
    template = "{{ raise_exception('No') if messages[0].role == 'system' }}" + tiny.CHAT_TEMPLATE
    transformers.AutoTokenizer.from_pretrained(base, chat_template=template).save_pretrained(adapter)
    with pytest.raises(UsageError, match="refuses row 2 of your chats"):
        compare(adapter, faithful, chats=[{"instruction": "Hi"}, {"instruction": "Hi", "system": "Be brief."}])


def other_vocabulary(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def other_stop(folder):
    exports.edit_json(folder / "tokenizer_config.json", eos_token="<pad>")
    exports.edit_json(folder / "generation_config.json", eos_token_id=0)


FAULTS = {
    "a template": ("text", lambda at: (at / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + " ")),
    "no template": ("text", lambda at: (at / "chat_template.jinja").unlink()),
    "a vocabulary": ("tokens", other_vocabulary),
    "a config": ("base", lambda at: exports.edit_json(at / "config.json", rope_parameters=tiny.YARN)),
    "no vocabulary": ("tokens", lambda at: (at / "tokenizer.json").unlink()),
    "an architecture": ("base", lambda at: exports.edit_json(at / "config.json", architectures=["GemmaForCausalLM"])),
    "a vocab_size": ("base", lambda at: exports.edit_json(at / "config.json", vocab_size=300)),
    "a tied head": ("base", lambda at: exports.edit_json(at / "config.json", tie_word_embeddings=True)),
    "an adapter beside it": ("adapter", lambda at: (at / "adapter_config.json").write_text("{}")),
    "NaN": ("base", lambda at: edit_weights(at, lambda key, tensor: tensor * (torch.nan if key == UP else 1))),
    "a shape": ("base", lambda at: edit_weights(at, lambda key, tensor: tensor[:9] if key == UP else tensor)),
    "a temperature": ("sampling", lambda at: exports.edit_json(at / "generation_config.json", temperature=1.5)),
    "a stop token": ("stop", other_stop),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_at_its_stage(strong, export, fault):
    name, plant = FAULTS[fault]
    plant(export)
    assert_differs(row_of(strong, export), name)


def test_the_report_shows_the_first_difference(strong, export):
    (export / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE.replace("assistant", "model"))
    result = CliRunner().invoke(app, ["compare", str(strong), "--with", str(export)])
    shown = " ".join(result.output.split())
    assert result.exit_code == 1
    assert "differ, first in the prompt's text" in shown
    assert r"training has 'assistant\n' and the export has 'model\n'" in shown
    assert "100% of the fine-tune is kept" in shown


def test_long_work_shows_its_progress_in_a_log(strong, faithful, monkeypatch):
    monkeypatch.setattr("servable_lora.cli.terminal.LINE_SECONDS", 0)
    result = CliRunner().invoke(app, ["compare", str(strong), "--with", str(faithful), "--json"])
    assert "Comparing the weights: 100%" in result.stderr
    assert json.loads(result.stdout)["verdict"] == "servable"


def test_a_lost_tensor_is_never_a_pass(strong, export):
    edit_weights(export, lambda key, tensor: None if key == "model.norm.weight" else tensor)
    assert row_of(strong, export).verdict == "inconclusive"
    edit_weights(export, lambda key, tensor: None)
    assert row_of(strong, export).verdict == "inconclusive"


BITSANDBYTES = {
    "8 bits": (8, {}),
    "nf4": (4, {}),
    "fp4, twice": (4, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True}),
}


@pytest.mark.parametrize("kind", BITSANDBYTES)
def test_bitsandbytes(base, strong, weak, faithful, kind, tmp_path):
    bits, options = BITSANDBYTES[kind]
    folder = exports.with_bitsandbytes(faithful, tmp_path / "strong", bits, **options)
    assert_same(row_of(strong, folder))

    theirs = tiny.load(folder, device_map="cpu").dequantize().state_dict()[UP].float().numpy()
    ours = read_matrices(read_entries(folder))[UP]
    assert np.allclose(ours.whole(), theirs, atol=2e-3)
    assert np.array_equal(ours.rows(3, 10), ours.whole()[3:10])

    exact = exports.merged(base, weak, tmp_path / "exact", torch.float32)
    assert row_of(weak, exports.with_bitsandbytes(exact, tmp_path / "weak", bits, **options)).verdict != "servable"


def test_after_qlora_on_a_quantized_base(base, tmp_path):
    quantized = exports.with_bitsandbytes(base, tmp_path / "base", 4)
    adapter = adapters.save_adapter(base, tmp_path / "adapter").configure(base_model_name_or_path=str(quantized)).path
    assert_same(row_of(adapter, exports.merged(base, adapter, tmp_path / "into the original")))
    assert_differs(row_of(adapter, quantized), "adapter")


@pytest.mark.sweep
def test_llm_compressor(base, strong, faithful, tmp_path):
    schemes = ["W8A16", "W4A16", "W4A16_ASYM", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16", "GPTQ"]
    rescaling = ["AWQ", "SmoothQuant"]
    for scheme, folder in exports.with_llm_compressor(faithful, tmp_path / "with", schemes + rescaling).items():
        assert_same(row_of(strong, folder), not_compared=["base"] if scheme in rescaling else [])
    for folder in exports.with_llm_compressor(base, tmp_path / "without", ["W4A16", "AWQ"]).values():
        assert_differs(row_of(strong, folder), "adapter")


@pytest.fixture(scope="module")
def gguf_file(faithful, tmp_path_factory):
    return exports.as_gguf(faithful, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q6_K", "Q4_K_M"])
def test_a_gguf_model(strong, gguf_file, kind):
    assert_same(row_of(strong, exports.quantized_gguf(gguf_file, kind)))


def test_a_gguf_model_in_several_files_is_found_in_its_folder(strong, gguf_file, tmp_path):
    split = [systems.program("llama-gguf-split"), "--split-max-tensors", "8", gguf_file, tmp_path / "model"]
    subprocess.run(split, check=True, capture_output=True)
    assert len(list(tmp_path.iterdir())) == 3
    assert_same(row_of(strong, tmp_path))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("text", {"change": lambda writer: writer.add_chat_template("{{ messages[-1].content }}")}),
        ("base", {"interleave": False}),
        ("base", {"change": lambda writer: writer.add_rope_freq_base(5e5)}),
        ("base", {"change": lambda writer: writer.add_rope_scaling_factor(8)}),
        ("base", {"change": lambda writer: writer.add_block_count(1)}),
        ("sampling", {"change": lambda writer: writer.add_sampling_temp(1.5)}),
        ("stop", {"change": lambda writer: writer.add_eos_token_id(0)}),
    ],
)
def test_a_fault_in_a_gguf_model(strong, faithful, name, options, tmp_path):
    assert differing(row_of(strong, exports.as_gguf(faithful, tmp_path / "model.gguf", **options)))[0] == name


@pytest.mark.parametrize(("factors", "stages"), [(None, ["base"]), ([1, 1, 1, 2, 8, 8, 8, 8], [])])
def test_a_gguf_model_must_keep_llama_3_s_rope_scaling(factors, stages, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    base = tiny.save_base(tmp_path / "base", rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    adapter = adapters.save_adapter(base, tmp_path / "adapter").path

    def add_factors(writer):
        if factors:
            writer.add_tensor("rope_freqs.weight", torch.tensor(factors).float().numpy())

    merged = exports.merged(base, adapter, tmp_path / "merged")
    assert differing(row_of(adapter, exports.as_gguf(merged, tmp_path / "model.gguf", change=add_factors))) == stages


def test_a_gguf_model_that_adds_a_bos(base, tmp_path):
    adapter = adapters.save_adapter(base, tmp_path / "adapter").path
    merged = exports.merged(base, adapter, tmp_path / "merged")
    file = exports.as_gguf(merged, tmp_path / "model.gguf", change=lambda writer: writer.add_add_bos_token(True))
    assert_same(row_of(adapter, file))

    for folder in (adapter, merged):
        transformers.AutoTokenizer.from_pretrained(base, chat_template="{{ messages[-1].content }}").save_pretrained(
            folder
        )
    file = exports.as_gguf(merged, tmp_path / "model.gguf", change=lambda writer: writer.add_add_bos_token(True))
    assert_differs(row_of(adapter, file), "tokens")


def test_a_gguf_adapter(base, strong, tmp_path):
    file = exports.as_gguf_adapter(base, strong, tmp_path / "adapter.gguf")
    assert_same(row_of(strong, file), not_compared=["text", "tokens", "base", "sampling", "stop"])

    row = row_of(strong, exports.as_gguf_adapter(base, strong, tmp_path / "part.gguf", leave_out="1.self_attn.v_proj"))
    assert_differs(row, "adapter")
    assert "missing from model.layers.1.self_attn.v_proj" in row.findings[0].message


def test_a_gguf_adapter_has_lost_rslora_s_scale(base, tmp_path):
    adapter = adapters.save_adapter(base, tmp_path / "adapter", r=16, use_rslora=True).path
    row = row_of(adapter, exports.as_gguf_adapter(base, adapter, tmp_path / "adapter.gguf"))
    assert_differs(row, "adapter")
    assert row.kept == 0.25
    assert "use_rslora" in stage(row, "adapter").remedy


def test_a_damaged_gguf_file_gives_a_verdict(strong, gguf_file, tmp_path):
    whole = gguf_file.read_bytes()
    damaged = tmp_path / "damaged.gguf"
    for number in range(ROUNDS):
        draw = random.Random(number)
        place = draw.randrange(draw.choice([600, 8000]))
        damaged.write_bytes(whole[:place] + draw.randbytes(4) + whole[place + 4 :])
        assert len(row_of(strong, damaged).stages) == 6

    damaged.write_bytes(whole[: len(whole) // 2])
    row = row_of(strong, damaged)
    assert row.verdict == "inconclusive"
    assert "truncated" in row.findings[0].message


def test_a_wrong_call_names_its_cause(strong, faithful, export, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="does not exist"):
        compare(strong, "localhost:8000")
    with pytest.raises(UsageError, match="holds an adapter"):
        compare(strong, strong)
    with pytest.raises(UsageError, match="--model"):
        compare(strong, faithful, model="pirate")
    with pytest.raises(UsageError, match="Pass the adapter first"):
        compare(faithful, export)

    (export / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="no model's weights"):
        compare(strong, export)

    (tmp_path / "model.gguf").touch()
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UsageError, match="`gguf` extra"):
        compare(strong, tmp_path / "model.gguf")
