"""Each input is a PEFT adapter, rewritten as the other tool's source says that it saves one."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.differential import samples
from tests.support import saved, zoo
from tests.support.adapters import Folder, save_adapter
from tests.support.repairs import fixed, refusal, run_printed_repair


def as_mlx(adapter, folder, **fields):
    folder.mkdir()
    tensors = {}
    for key, tensor in adapter.tensors.items():
        module, _, leaf = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        if ".lora_" in key:
            tensors[f"{module.replace('.experts', '.switch_mlp')}.lora_{leaf[-1].lower()}"] = (
                tensor.T if tensor.ndim == 2 else tensor
            ).contiguous()
    save_file(tensors, folder / "adapters.safetensors")
    save_file({key: 0 * tensor for key, tensor in tensors.items()}, folder / "0000100_adapters.safetensors")
    config = {"model": adapter.config["base_model_name_or_path"], "lora_parameters": {"rank": 7, "scale": 2.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"fine_tune_type": "lora"} | fields))
    return folder


def lora_of(adapter):
    return {key: tensor for key, tensor in adapter.tensors.items() if ".lora_" in key}


def test_mlx_is_converted_by_the_printed_command(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter = save_adapter(base, tmp_path / "peft", target_modules=["q_proj", "down_proj", "embed_tokens"])
    result = Folder(run_printed_repair(as_mlx(adapter, tmp_path / "mlx"))[1])
    saved.assert_holds(result.path, lora_of(adapter))
    assert result.config["r"] == 7
    assert result.config["lora_alpha"] == 14


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"fine_tune_type": "dora"}, "DoRA"),
        ({"lora_parameters": None}, "rank and scale"),
        ({"lora_layers": 2, "lora_parameters": {"rank": 7, "scale": 2, "alpha": 16}}, "early versions"),
    ],
)
def test_mlx_whose_update_is_not_determined(adapter, tmp_path, fields, reason):
    assert reason in refusal(as_mlx(adapter, tmp_path / "mlx", **fields), tmp_path / "out")


def test_tinker_s_head(base, tmp_path):
    adapter = save_adapter(base, tmp_path / "tinker", target_modules=["q_proj", "lm_head"])
    want = lora_of(adapter)
    adapter.store(want).rename("lm_head", "model.unembed_tokens").configure(target_modules=["q_proj", "unembed_tokens"])
    saved.assert_holds(fixed(adapter.path, tmp_path / "out")[0].path, want)


@pytest.mark.parametrize("tool", ["tinker", "mlx"])
def test_experts_in_one_tensor(tmp_path, tool):
    base = zoo.save("qwen3_moe", tmp_path / "base")
    (sample,) = samples.make(base, tmp_path, {"per expert": samples.MIXTURE["per expert"]})
    want = sample.adapter.tensors
    stacked = {}
    for key in [key for key in want if ".experts.0." in key]:
        names = [key.replace(".experts.0.", f".experts.{number}.") for number in range(4)]
        is_shared = tool == "tinker" and ("lora_B" in key) == ("down_proj" in key)
        want |= {name: want[key] for name in names if is_shared}
        name = key.replace(".experts.0.", ".experts.")
        for part, short in {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items() if tool == "tinker" else ():
            name = name.replace(part, short)
        stacked |= dict.fromkeys(names) | {name: torch.stack([want[each] for each in names[: 1 if is_shared else 4]])}
    adapter = sample.adapter.put(stacked).configure(target_modules="all-linear", target_parameters=None)
    source = as_mlx(adapter, tmp_path / "mlx") if tool == "mlx" else adapter.path
    saved.assert_holds(fixed(source, tmp_path / "out")[0].path, want)


@pytest.mark.parametrize(
    ("file", "name"), [("consolidated/lora.safetensors", "mistral-finetune"), ("model-lora.gguf", "GGUF")]
)
def test_a_format_that_is_not_converted_is_named(tmp_path, file, name):
    (tmp_path / "consolidated").mkdir()
    save_file({"layers.0.attention.wq.lora_A.weight": torch.ones(2, 2)}, tmp_path / file)
    report = Folder(tmp_path).report()
    assert report.verdict == "unservable"
    assert name in report.findings[0].message
