"""The printed repair command runs as it stands. `tests/differential/` runs it for every kind of broken adapter."""

import json

import pytest
import torch

from servable_lora import fix, verify
from tests.support import tiny
from tests.support.adapters import Q_B, Folder, nudged, save_adapter
from tests.support.repairs import printed_repair, run_printed_repair, save_fsdp_shards


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("place", ["..", "."])
def test_it_repeats_the_call_s_arguments_and_picks_a_new_folder(adapter, base, monkeypatch, place):
    adapter.rename(".mlp.", "._orig_mod.mlp.").configure(base_model_name_or_path="/elsewhere")
    monkeypatch.chdir(adapter.path / place)
    (adapter.path.parent / "fixed").mkdir()
    words, result = run_printed_repair(adapter.path, "--base", base, "--vllm-args", "--enable-lora --api-key hush")
    assert "hush" not in str(words)
    assert result.resolve() == adapter.path.parent / "fixed-2"
    assert verify(result).verdict == "servable"


@pytest.mark.parametrize("saved_as", ["modules_to_save", "a plain tensor"])
@pytest.mark.parametrize("trained", [False, True])
def test_a_full_lm_head_is_merged_only_if_it_was_trained(base, tmp_path, saved_as, trained):
    adapter = save_adapter(base, tmp_path / "a", modules_to_save=["lm_head"])
    key = "base_model.model.lm_head.weight"
    adapter.put({key: adapter.tensors[key] + 0.01 * trained})
    adapter.configure(**{} if saved_as == "modules_to_save" else {"modules_to_save": None})
    words, result = run_printed_repair(adapter.path)
    assert ("--merge" in words) == trained
    assert verify(result).verdict == "servable"


def test_a_changed_copy_of_an_embedding_is_merged(base, tmp_path):
    adapter = save_adapter(base, tmp_path / "a", target_modules=["embed_tokens"])
    adapter.put({name: 2 * tensor for name, tensor in adapter.tensors.items() if "base_layer" in name})
    assert "--merge" in run_printed_repair(adapter.path)[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda a: a.rename("layers.1.", "layers.2."),
        lambda a: a.configure(r=14),
        lambda a: a.put({Q_B: torch.empty(0)}),
        lambda a: a.configure(init_lora_weights="pissa_niter_4"),
        lambda a: a.configure(use_dora=True),
        lambda a: a.configure(modules_to_save=["lm_head"]),
        lambda a: a.configure(bias="all", base_model_name_or_path="/elsewhere"),
    ],
    ids=["no such layer", "rank", "no shards", "no initial adapter", "no magnitudes", "lost head", "no base"],
)
def test_no_command_is_printed_that_would_fail(adapter, tmp_path, damage):
    assert damage(adapter).report().verdict == "unservable"
    assert printed_repair(adapter.path) is None
    assert {fix(adapter.path, out=tmp_path / "out", merge=merge).verdict for merge in (False, True)} == {"unservable"}


def test_a_conversion_that_the_given_server_would_reject_is_not_offered(base, tmp_path):
    nudged(tiny.lora_model(base, r=16, init_lora_weights="pissa")).save_pretrained(tmp_path / "a")
    assert printed_repair(tmp_path / "a", "--vllm-args", "--enable-lora") is None  # its rank would double
    assert printed_repair(tmp_path / "a", "--vllm-args", "--enable-lora --max-lora-rank 32")


@pytest.mark.parametrize(
    ("state", "known"),
    [({}, True), ({"max_steps": 5}, False), ({"best_model_checkpoint": "run/checkpoint-2"}, False)],
)
def test_a_checkpoint_s_shards_are_used_only_if_they_have_the_final_weights(adapter, tmp_path, state, known):
    run = adapter.copy(tmp_path / "run").store({}).path
    save_fsdp_shards(last := adapter.copy(run / "checkpoint-4"))
    (last.path / "trainer_state.json").write_text(json.dumps({"global_step": 4, "max_steps": 4} | state))
    if known:
        words, result = run_printed_repair(run)
        assert words[2:4] == ["--shards", str(last.path)]
        torch.testing.assert_close(Folder(result).tensors, adapter.tensors, rtol=0, atol=0)
    else:
        assert printed_repair(run) is None


def test_each_row_of_the_report_has_its_own_command_on_its_errors(adapter, tmp_path):
    adapter.rename(".mlp.", "._orig_mod.mlp.").put({Q_B: torch.zeros(64, 7)})
    for name in ("checkpoint-1", "checkpoint-2", "a", "b"):
        adapter.copy(tmp_path / "run" / name)
    rows = verify(tmp_path / "run").to_dict()["adapters"]
    assert [row["findings"][0]["fix"][-1] for row in rows] == [
        "fixed",
        "fixed-2",
        "fixed-checkpoint-1",
        "fixed-checkpoint-2",
    ]
    assert {(row["findings"][1]["severity"], row["findings"][1]["fix"]) for row in rows} == {("warning", None)}


def test_after_a_refusal_fix_offers_the_merge(base, tmp_path):
    dora = save_adapter(base, tmp_path / "dora", use_dora=True)
    (report,) = fix(dora.path, out="out").adapters
    assert report.findings[0].fix == ("servable-lora", "fix", str(dora.path), "--merge", "--out", "merged")
