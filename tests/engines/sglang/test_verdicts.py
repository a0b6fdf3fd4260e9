"""What needs no server. `differential/test_sglang.py` holds the same rules against a real one."""

import json
import subprocess
import sys

import pytest
import torch
import yaml
from click.testing import CliRunner

from servable_lora import UsageError, fix, verify
from servable_lora.cli import app
from tests.support import tiny
from tests.support.adapters import Q_B, Folder, save_adapter

ANY = "--enable-lora --max-lora-rank 16 --lora-target-modules all"


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        (f"{ANY} --port 9000 --log-level debug --mem-fraction-static 0.5", ("servable",)),
        ("--lora-paths a=/a", ("servable",)),
        ("--port 9000", ("unservable", "missing-flag")),
        (f"{ANY} --max-lora-rank 4", ("unservable", "missing-flag")),
        (f"{ANY} --lora-target-modules q_proj v_proj", ("unservable", "excluded-module")),
        (f"{ANY} --load-format dummy", ("unservable", "dummy-weights")),
        (f"{ANY} --max-loras-in-all 3", ("unservable", "invalid-flag")),
        (f"{ANY} --lora-paths a=/a a=/b", ("unservable", "invalid-flag")),
        *(
            (f"{ANY} {flags}", ("unservable", "invalid-flag"))
            for flags in (
                *("-O3", "--dtype FLOAT16", "--tp-size 3", "--served-model-name a:b", "--max-loaded-loras 4"),
                "--enable-lora-overlap-loading",
            )
        ),
        (f"{ANY} --enable-lora-overlap-loading --max-loaded-loras 16", ("servable",)),
        (f"{ANY} --enable-hierarchical-cache --hicache-storage-backend file", ("inconclusive", "unchecked-flag")),
        (f"{ANY} --quantization gguf", ("inconclusive", "unchecked-flag")),
        (f"{ANY} --json-model-override-args '{{\"rope_theta\": 5}}'", ("inconclusive", "unchecked-flag")),
    ],
)
def test_the_flags_of_a_given_server(adapter, flags, outcome):
    assert adapter.outcome(sglang_args=flags)[: len(outcome)] == outcome


def test_keys_are_neither_printed_nor_recorded(adapter, tmp_path):
    report = fix(adapter.path, out=tmp_path / "out", sglang_args=f"{ANY} --api-key hush --admin-api-key=hush")
    assert report.verdict == "servable"
    assert "hush" not in json.dumps(report.to_dict()) + (tmp_path / "out/servable_manifest.json").read_text()


@pytest.mark.parametrize(("version", "verdict"), [("0.5.22", "servable"), ("9.0", "servable"), ("0.4", "inconclusive")])
def test_versions(adapter, version, verdict):
    assert adapter.outcome(sglang=version)[0] == verdict


def test_a_minor_version_stands_for_its_newest_release(adapter):
    assert adapter.report(sglang="1.0").target == "1.0.1"
    assert adapter.outcome(sglang="1.0") == ("servable",)


def test_a_pickle_under_a_load_format_that_does_not_read_it(adapter):
    assert adapter.pickle().outcome(sglang_args=f"{ANY} --load-format safetensors") == (
        "unservable",
        "shadowed-weights",
    )


def test_a_tied_head_needs_the_flag(tmp_path):
    base = tiny.save_base(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    adapter = save_adapter(base, tmp_path / "a", target_modules=["lm_head"]).configure(target_modules="all-linear")
    assert adapter.outcome(sglang_args=ANY)[0] == "servable"
    assert adapter.outcome(sglang_args="--enable-lora")[:2] == ("unservable", "excluded-module")


def test_the_rank_also_fits_the_adapters_in_the_user_s_flags(base, adapter, tmp_path):
    wide = save_adapter(base, tmp_path / "wide", r=32).path
    words = ["serve", str(adapter.path), "--print", "--sglang", "1.0.1", "--", "--lora-paths", f"b={wide}"]
    assert "--max-lora-rank 32 " in CliRunner().invoke(app, words).stdout


def test_a_version_that_is_none(adapter):
    with pytest.raises(UsageError, match="SGLang"):
        verify(adapter.path, sglang="latest")


def test_an_architecture_without_a_record_is_inconclusive(tmp_path):
    adapter = save_adapter(base := tiny.save_base(tmp_path / "base"), tmp_path / "adapter")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"architectures": ["NewForCausalLM"]}))
    assert adapter.outcome(sglang="1.0.1")[0] == "inconclusive"


@pytest.mark.parametrize(
    "lora",
    [
        {"use_rslora": True},
        {"alpha_pattern": {"v_proj": 40}},
        {"rank_pattern": {"q_proj": 3}},
        {"target_modules": ["q_proj"]},
        {"target_modules": ".*[qv]_proj"},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    ],
    ids=str,
)
def test_fix_writes_one_adapter_for_both_engines(base, tmp_path, lora):
    adapter = save_adapter(base, tmp_path / "adapter", **lora)
    both = {"vllm": "0.35", "sglang": "1.0.1"}
    rows = verify(adapter.path, **both).adapters
    assert [row.engine for row in rows] == ["vllm", "sglang"]
    assert rows[1].verdict == "unservable"
    fix(adapter.path, out=tmp_path / "out", **both)
    rows = verify(tmp_path / "out").adapters
    assert [(row.engine, row.verdict) for row in rows] == [("vllm", "servable"), ("sglang", "servable")]
    before, after = (tiny.load(base) for _ in range(2))
    before.load_adapter(adapter.path), after.load_adapter(tmp_path / "out")
    assert torch.allclose(tiny.log_probabilities(before), tiny.log_probabilities(after), atol=1e-4)


def test_a_tensor_that_ends_the_server_is_named_as_such(adapter):
    (finding, *_) = Folder(adapter.path).put({Q_B: torch.empty(0)}).report(sglang="1.0.1").findings
    assert "server ends at the first request" in finding.message
    assert "vLLM" not in finding.message


def test_a_container_runs_the_official_image(adapter):
    words = ["serve", str(adapter.path), "--print", "--sglang", "1.0.1", "--format", "compose"]
    result = CliRunner().invoke(app, words)
    (service,) = yaml.safe_load(result.stdout)["services"].values()
    assert service["image"] == "lmsysorg/sglang:v1.0.1"
    assert f"adapter={adapter.path}" in [*service.get("entrypoint", ()), *service["command"]]


def test_who_does_not_ask_for_sglang_does_not_import_it(adapter):
    code = "import sys, servable_lora; servable_lora.verify(sys.argv[1]); print(*sys.modules)"
    assert "sglang" not in subprocess.check_output([sys.executable, "-c", code, adapter.path], text=True)


def test_saved_modules_that_training_did_not_change(base, tmp_path):
    norms = save_adapter(base, tmp_path / "norms", modules_to_save=["input_layernorm", "norm"])
    assert norms.outcome(sglang="1.0.1") == ("servable",)
    assert norms.outcome(sglang="1.0.1", sglang_args="--enable-lora --lora-strict-loading")[0] == "unservable"
    norms.put({key: tensor * 1.1 for key, tensor in norms.tensors.items() if "norm" in key})
    assert norms.outcome(sglang="1.0.1") == ("unservable", "saved-module")

    projection = save_adapter(base, tmp_path / "projection", target_modules=["o_proj"], modules_to_save=["down_proj"])
    assert projection.outcome(sglang="1.0.1") == ("unservable", "extra-tensor")
