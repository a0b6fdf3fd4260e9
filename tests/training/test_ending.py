"""What the callback adds when training ends: the probe, and a merged model."""

import pytest
import torch

from servable_lora import PreflightError, ServableLoRA, UsageError, verify
from servable_lora.training import ending
from tests.support import saved, tiny, zoo
from tests.support.adapters import Folder


def train(model, output, settings=None, **options):
    trainer = tiny.trainer(model, output, [ServableLoRA(**options)], **settings or {})
    trainer.train()
    return trainer


def test_the_final_weights_have_a_probe_wherever_they_are_saved(base, engine, tmp_path):
    trainer = train(tiny.lora_model(base), tmp_path, export_dir=tmp_path / "export")
    trainer.save_model(str(tmp_path / "final"))
    next(p for name, p in trainer.model.named_parameters() if "lora_B" in name).data += 1
    trainer.save_model(str(tmp_path / "changed"))
    places = ["checkpoint-2", "checkpoint-4", "export/step-4", "final", "changed"]
    assert [bool(saved.manifest(tmp_path / place)["probe"]) for place in places] == [False, True, True, True, False]
    assert Folder(tmp_path / "checkpoint-4").report(smoke=engine.url).evidence == "parity"


def test_it_belongs_to_the_best_checkpoint_if_that_was_loaded(base, tmp_path):
    settings = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], metric_for_best_model="early", **settings)
    trainer.compute_metrics = lambda _: {"early": -trainer.state.global_step}
    trainer.train()
    assert [bool(saved.manifest(tmp_path / f"checkpoint-{n}")["probe"]) for n in (2, 4, 6)] == [True, False, False]


def test_it_can_be_switched_off_and_changes_no_random_state(base, tmp_path):
    states = []
    for probe in (True, False):
        trainer = train(tiny.lora_model(base), tmp_path / str(probe), probe=probe)
        states.append((torch.get_rng_state().tolist(), trainer.model.training))
        assert bool(saved.manifest(tmp_path / str(probe) / "checkpoint-4")["probe"]) == probe
    assert states[0] == states[1]
    with pytest.raises(UsageError, match="true or false"):
        ServableLoRA(probe="no")


def test_dora_is_merged_at_the_end(base, tmp_path, caplog):
    (tmp_path / "merged").mkdir()
    trainer = train(tiny.lora_model(base, use_dora=True), tmp_path, merge=True, on_failure="raise")
    assert verify(tmp_path / "merged-2").verdict == "servable"
    want = tiny.log_probabilities(trainer.model)
    before = tiny.log_probabilities(tiny.load(base))
    assert (tiny.log_probabilities(tiny.load(tmp_path / "merged-2")) - want).norm() < 0.02 * (want - before).norm()
    assert {each.levelname for each in caplog.records if each.name == "servable_lora"} == {"INFO"}
    assert f"vllm serve {tmp_path}/merged-2" in caplog.text
    assert not list(tmp_path.glob(".*"))


def test_an_update_that_16_bits_would_lose_is_merged_in_float32(base, tmp_path):
    trainer = train(tiny.lora_model(base, use_dora=True), tmp_path, {"learning_rate": 1e-5}, merge=True)
    assert verify(tmp_path / "merged").adapters[0].serve.argv[-2:] == ("--dtype", "float32")
    got = tiny.log_probabilities(tiny.load(tmp_path / "merged"))
    torch.testing.assert_close(got, tiny.log_probabilities(trainer.model), atol=1e-5, rtol=0)


def test_merging_excuses_only_what_it_solves(base, tmp_path):
    model = tiny.lora_model(base)
    model.base_model.model.model.norm.weight.requires_grad = True
    with pytest.raises(PreflightError, match="unsaved-weights"):
        train(model, tmp_path, merge=True)


def test_a_merge_has_a_deadline(base, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ending, "MERGE_SECONDS", 0.01)
    train(tiny.lora_model(base), tmp_path, merge=True)
    assert "Merging took more than" in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize("name", ["llama", "llama-tied"])
def test_trained_tokens_are_converted_and_keep_their_probe(tmp_path, name, request, caplog):
    base = request.getfixturevalue("base") if name == "llama" else zoo.save(name, tmp_path / "base")
    train(tiny.lora_model(base, trainable_token_indices=list(range(40, 48))), tmp_path, vllm="0.32")
    manifest = saved.manifest(tmp_path / "checkpoint-4")
    assert manifest["verdict"] == "servable"
    assert manifest["repairs"][0]["name"] == "token-lora"
    assert {each.levelname for each in caplog.records if each.name == "servable_lora"} == {"INFO"}
    if name == "llama":
        report = Folder(tmp_path / "checkpoint-4/servable/default").report(smoke=request.getfixturevalue("engine").url)
        assert report.verdict == "servable"
        assert report.evidence == "parity"
