import json

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model

from examples import cpu_vllm
from servable_lora import fix
from tests.differential import samples
from tests.support import systems, tiny, vllm, zoo
from tests.support.repairs import refusal


def in_float32(base, **options):
    """So that the merged weights are not rounded."""
    zoo.load(base).save_pretrained(base.with_name("float32"), **options)
    tiny.save_tokenizer(base.with_name("float32"))
    return base.with_name("float32")


def trained(base, folder, resize=None, **lora):
    network = zoo.load(base)
    if resize:
        network.resize_token_embeddings(resize, mean_resizing=False)
    model = get_peft_model(network, tiny.lora_config(**lora))
    torch.manual_seed(1)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return tiny.log_probabilities(model)


def merged(adapter, out):
    (report,) = fix(adapter, out=out, merge=True).adapters
    assert report.serve, report.findings
    assert report.serve.argv == ("vllm", "serve", str(out))
    return out


BOTH = ["embed_tokens", "lm_head"]
CASES = {
    "dora": ("llama", {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
    "biases": ("qwen2", {"lora_bias": True, "bias": "all", "target_modules": ["q_proj"]}),
    "trained heads and norms": ("llama", {"modules_to_save": [*BOTH, "input_layernorm"]}),
    "trained head, tied": ("llama-tied", {"modules_to_save": ["lm_head"]}),
    "embedding LoRA, tied": ("qwen2-tied", {"target_modules": ["embed_tokens"]}),
    "new vocabulary": ("llama", {"resize": 264, "modules_to_save": BOTH}),
    "new vocabulary, tied and frozen": ("llama-tied", {"resize": 264}),
    "trainable tokens": ("llama", {"trainable_token_indices": [40, 47]}),
    "trainable tokens, tied": ("llama-tied", {"trainable_token_indices": {"embed_tokens": [40, 47]}}),
    "pissa": ("llama", {"init_lora_weights": "pissa", "use_rslora": True}),
    "a layer that vLLM ignores": ("phi3", {}),
    "a tower": ("gemma3", {"target_modules": ["q_proj"]}),
}


@pytest.mark.parametrize(("name", "lora"), CASES.values(), ids=CASES)
def test_the_merged_model_is_the_trained_one(tmp_path, name, lora):
    base = in_float32(zoo.save(name, tmp_path / "base"), max_shard_size="200KB")
    want = trained(base, tmp_path / "adapter", **lora)
    assert torch.allclose(
        tiny.log_probabilities(zoo.load(merged(tmp_path / "adapter", tmp_path / "out"))), want, atol=1e-3
    )


def test_a_model_that_stores_its_inputs_first(tmp_path):
    base = in_float32(tiny.save_base(tmp_path / "base", "gpt2", tie_word_embeddings=True))
    want = trained(base, tmp_path / "adapter", target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
    assert torch.allclose(
        tiny.log_probabilities(zoo.load(merged(tmp_path / "adapter", tmp_path / "out"))), want, atol=1e-3
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts(tmp_path, name):
    base = in_float32(zoo.save(name, tmp_path / "base"))
    (made,) = samples.make(base, tmp_path, {"fused": samples.MIXTURE["fused, patterns"]})
    got = tiny.log_probabilities(zoo.load(merged(made.adapter.path, tmp_path / "out")))
    assert torch.allclose(got, made.log_probabilities, atol=1e-3)


def test_new_tokens_whose_rows_were_lost_are_refused(adapter, base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(adapter.path)
    assert "were not saved" in refusal(adapter.path, tmp_path / "out", merge=True)


@pytest.mark.parametrize(
    "fields", [{"r": 3}, {"alora_invocation_tokens": [5]}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}]
)
def test_what_the_files_do_not_determine_is_refused(adapter, tmp_path, fields):
    assert refusal(adapter.configure(**fields).path, tmp_path / "out", merge=True)


@pytest.mark.slow
@pytest.mark.sweep
def test_vllm_serves_it_with_the_trained_tokenizer_template_and_stop_token(tmp_path):
    base = in_float32(zoo.save("llama", tmp_path / "base"))
    want = trained(base, tmp_path / "adapter", resize=260, modules_to_save=BOTH, use_dora=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages[0]['content'] }}<end>"
    tokenizer.save_pretrained(tmp_path / "adapter")
    out = merged(tmp_path / "adapter", tmp_path / "out")
    assert json.loads((out / "servable_manifest.json").read_text())["repairs"][-1]["name"] == "merge"
    with vllm.engine(["vllm", "serve", str(out)], tmp_path) as engine:
        assert torch.allclose(engine.log_probabilities(str(out)), want, atol=1e-3)
        assert engine.prompt(str(out), [{"role": "user", "content": "a"}]) == tokenizer("a<end>").input_ids
        assert engine.stops_at(str(out), 259)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_fastchat_worker_answers_as_the_trained_model(tmp_path):
    base = in_float32(zoo.save("llama", tmp_path / "base"))
    trained(base, tmp_path / "adapter", use_dora=True)
    server = cpu_vllm.Server(cpu_vllm.free_port(), health_route="/openapi.json")
    command = [systems.python_of("fastchat"), "-m", "fastchat.serve.model_worker", "--no-register", "--device", "cpu"]
    command += ["--model-path", merged(tmp_path / "adapter", tmp_path / "out"), "--dtype", "float32"]
    with cpu_vllm.running(
        [*command, "--host", "127.0.0.1", "--port", str(server.port)], server, cwd=tmp_path, log=tmp_path / "log"
    ):
        reply = server.request("/worker_generate", prompt="Ahoy", temperature=0, max_new_tokens=12, echo=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ids = tokenizer("Ahoy", return_tensors="pt").input_ids
    models = zoo.load(base), PeftModel.from_pretrained(zoo.load(base), tmp_path / "adapter")
    answers = (model.generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :] for model in models)
    untrained, want = (tokenizer.decode(answer, skip_special_tokens=True) for answer in answers)
    assert json.loads(reply)["text"] == want != untrained
