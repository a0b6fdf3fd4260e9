"""The two comparisons on pretrained models: their tokenizers, their templates, their rounding and their images."""

import base64
import io
import json

import PIL.Image
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import get_peft_model

from servable_lora import verify
from tests.support import hub, saved, sglang, tiny, vllm
from tests.support.chat_runs import EXCHANGES, ChatRun

pytestmark = pytest.mark.sweep

SMALL_IMAGES = {"longest_edge": 512}
ONLY_TEXT_LAYERS = r".*text_model.*\.(q_proj|v_proj)"


@pytest.fixture(scope="module")
def smollm():
    return hub.download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def smolvlm():
    return hub.download("HuggingFaceTB/SmolVLM-256M-Instruct")


def in_bfloat16(run):
    return run.sft(
        model=tiny.load(run.base, torch.bfloat16), max_steps=3, learning_rate=2e-5, per_device_train_batch_size=1
    )


def test_rounding_in_a_deep_model_is_no_difference(smollm, tmp_path):
    report = ChatRun(smollm, tmp_path).train(in_bfloat16)
    assert report.verdict == "servable"
    assert report.findings == ()
    print(saved.manifest(tmp_path / "out")["training"]["forward_pass"])


def test_a_change_in_one_of_thirty_layers_is_found_in_bfloat16(smollm, tmp_path):
    def with_a_hook(run):
        trainer = in_bfloat16(run)
        layer = trainer.model.get_base_model().model.layers[17]
        layer.self_attn.o_proj.register_forward_hook(lambda _, given, output: output * 0.5)
        return trainer

    (finding,) = ChatRun(smollm, tmp_path).train(with_a_hook).findings
    assert "first in model.layers.17" in finding.message
    print(finding.message)


def picture(size):
    return PIL.Image.effect_noise(size, 60).convert("RGB")


def on_images(run):
    processor = transformers.AutoProcessor.from_pretrained(run.base, size=SMALL_IMAGES)
    rows = []
    for question, answer in list(EXCHANGES.items())[:3]:
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": [picture((640, 480))]})
    network = transformers.AutoModelForImageTextToText.from_pretrained(run.base, dtype=torch.float32)
    model = get_peft_model(network, tiny.lora_config(target_modules=ONLY_TEXT_LAYERS))
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "max_length": None, "learning_rate": 1e-4}
    return run.other(
        trl.SFTTrainer, trl.SFTConfig, Dataset.from_list(rows), model, settings, processing_class=processor
    )


def test_the_printed_command_makes_as_many_tokens_of_an_image_as_training(smolvlm, tmp_path):
    run = ChatRun(smolvlm, tmp_path)
    run.train(on_images)
    report = verify(run.out, vllm=vllm.VERSION).adapters[-1]
    assert report.verdict == "servable", report.findings
    assert {"training rows", "forward pass"} <= set(report.checks.compared)
    assert verify(run.out, vllm_args="--enable-lora").adapters[-1].findings[0].rule == "other-image-tokens"
    assert verify(run.out, sglang=sglang.VERSION).verdict != "servable"

    png = io.BytesIO()
    picture((640, 480)).save(png, "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"},
    }
    prompts = []
    with vllm.engine([*report.serve.argv, "--limit-mm-per-prompt", '{"image": 1}'], tmp_path) as engine:
        for question in list(EXCHANGES)[:3]:
            messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
            request = {"model": "out", "messages": messages, "max_tokens": 1, "return_token_ids": True}
            prompts.append(json.loads(engine.server.request("/v1/chat/completions", **request))["prompt_token_ids"])
    assert len(run.rows) == 2
    for row in run.rows:
        assert any(row[: len(prompt)] == prompt for prompt in prompts)


def test_a_size_that_only_the_collator_sets_is_not_servable(smolvlm, tmp_path):
    def with_own_collator(run):
        trainer = on_images(run)
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: collate(rows)
        trainer.processing_class = transformers.AutoProcessor.from_pretrained(run.base)
        return trainer

    report = ChatRun(smolvlm, tmp_path).train(with_own_collator)
    assert report.findings[0].rule == "other-image-tokens"
    assert "Training made 64 tokens of an image" in report.findings[0].message
