"""`save()`, in one process and on real ranks without a Trainer."""

import pytest
import torch
import transformers

from servable_lora import UsageError, save, verify
from tests.support import adapters, saved, scenarios, tiny

MODES = {"zero3": "zero3", "fsdp2": "fsdp2", "fsdp1": "fsdp1", "accelerate": "ddp"}


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    names = [f"loop@{mode}" for mode in MODES]
    return scenarios.launch("tests.training.sharding.loop_ranks", None, 2, base, folder, names)


@pytest.mark.parametrize("mode", MODES)
def test_the_saved_adapter_is_the_live_one_and_training_goes_on_unchanged(runs, mode):
    seen = runs.seen(f"loop@{mode}")
    folder = runs.folder / f"loop@{mode}/step-4"
    assert seen["sharded"] == (mode != "accelerate")
    saved.assert_servable(folder, saved.as_saved(seen["weights"]))
    manifest = saved.manifest(folder)
    assert [manifest["training"][key] for key in ("sharding", "world_size", "step")] == [MODES[mode], 2, 4]
    assert [report["verdict"] for report in seen["reports"]] == ["servable"] * 2
    assert seen["reports"] == runs.seen(f"loop@{mode}", rank=1)["reports"]
    assert seen["losses"] == seen["stock losses"]
    assert [line for line in seen["log"] if not line.startswith("INFO") and "a file" not in line] == []


@pytest.mark.parametrize("mode", MODES)
def test_the_probe_is_that_of_the_saved_adapter(runs, base, mode):
    folder = runs.folder / f"loop@{mode}/step-2"
    probe = saved.manifest(folder)["probe"]
    model = tiny.load(base)
    model.load_adapter(folder)
    ids = torch.tensor([probe["token_ids"]])
    found = model.eval()(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    assert torch.allclose(found, torch.tensor(probe["trained"]), atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_a_failure_on_the_writing_rank_is_raised_on_every_rank(runs, mode):
    for rank in range(2):
        seen = runs.seen(f"loop@{mode}", rank)
        assert seen["unwritable"].startswith("OSError: The adapter could not be saved")
        assert seen["inner"].startswith("UsageError: The model is sharded" if mode == "fsdp1" else "servable")


def test_one_process_with_a_conversion_for_two_engines(base, tmp_path):
    model = adapters.as_if_trained(tiny.lora_model(base, use_rslora=True, target_modules=["q_proj"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    options = {"vllm": "0.35", "sglang": "1.0.1", "export_dir": tmp_path / "export"}
    report = save(model, tmp_path / "out", tokenizer=tokenizer, step=7, **options)
    assert [(row.engine, row.verdict, row.findings) for row in report.adapters] == [
        ("vllm", "servable", ()),
        ("sglang", "servable", ()),
    ]
    saved.assert_holds(tmp_path / "out", saved.as_saved(model.named_parameters()))
    assert [repair.name for repair in report.adapters[0].repairs] == ["fold-scales", "fill-projections"]
    assert [(row.engine, row.verdict) for row in verify(tmp_path / "export/step-7").adapters] == [
        ("vllm", "servable"),
        ("sglang", "servable"),
    ]
    assert model.training


def test_an_adapter_that_is_not_servable_is_written_all_the_same(base, tmp_path):
    model = adapters.as_if_trained(tiny.lora_model(base, use_dora=True))
    assert save(model, tmp_path).verdict == "unservable"
    assert (tmp_path / adapters.WEIGHTS).exists()


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "no LoRA adapter"),
        ({"out": "s3://bucket/x"}, "export_dir"),
        ({"step": "3"}, "whole number"),
        ({"tokenizer": "gpt2"}, "must be a tokenizer"),
    ],
)
def test_a_wrong_call(base, tmp_path, change, advice):
    with pytest.raises(UsageError, match=advice):
        save(**{"model": tiny.lora_model(base), "out": tmp_path} | change)
    assert not any(tmp_path.iterdir())
