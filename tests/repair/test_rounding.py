import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from servable_lora import UsageError, fix
from tests.support import tiny, vllm
from tests.support.adapters import Folder
from tests.support.repairs import dense_updates, run_printed_repair


def really_kept(base, adapter, merged):
    before, after = (load_file(folder / "model.safetensors") for folder in (base, merged))
    updates = {f"{name.removeprefix('base_model.model.')}.weight": u for name, u in dense_updates(adapter).items()}
    errors = (after[key].double() - before[key].double() - update for key, update in updates.items())
    return 1 - float(sum(e.square().sum() for e in errors) / sum(u.square().sum() for u in updates.values()))


def types_in(folder):
    return {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}


@pytest.mark.parametrize(("alpha", "dtype"), [(14, torch.bfloat16), (0.2, torch.float32), (0.01, torch.float32)])
def test_the_type_that_is_written_keeps_the_update(base, adapter, tmp_path, alpha, dtype):
    (report,) = fix(adapter.configure(lora_alpha=alpha).path, out=tmp_path / "out", merge=True).adapters
    assert report.findings == ()
    assert types_in(tmp_path / "out") == {dtype}
    assert really_kept(base, adapter, tmp_path / "out") > 0.9
    assert ("--dtype" in report.serve.argv) == (dtype == torch.float32)


def test_a_type_that_the_user_chose_is_written_and_judged(base, adapter, tmp_path):
    (report,) = fix(adapter.configure(lora_alpha=0.2).path, out=tmp_path / "out", merge=True, dtype="bfloat16").adapters
    kept = really_kept(base, adapter, tmp_path / "out")
    assert 0.5 < kept < 0.9
    assert report.repairs[0].kept["bfloat16"] == pytest.approx(kept, abs=0.01)
    assert Folder(tmp_path / "out").outcome() == ("unservable", "rounded-update")


@pytest.mark.parametrize("argument", ["vllm_args", "sglang_args"])
def test_a_server_that_would_round_the_update_away(adapter, tmp_path, monkeypatch, argument):
    monkeypatch.chdir(tmp_path)
    adapter.configure(lora_alpha=0.01).put({"base_model.model.model.norm.weight": torch.ones(64) + 1e-4})
    _, out = run_printed_repair(adapter.path)
    assert Folder(out).outcome(**{argument: "--port 1"}) == ("unservable", "rounded-update")
    assert Folder(out).outcome(**{argument: "--dtype float32"}) == ("servable",)


@pytest.mark.slow
@pytest.mark.sweep
def test_vllm_gives_the_whole_effect_of_a_small_update(base, adapter, tmp_path):
    adapter.configure(lora_alpha=0.2)
    argv = fix(adapter.path, out=tmp_path / "out", merge=True).adapters[0].serve.argv
    untrained = tiny.log_probabilities(tiny.load(base))
    trained = tiny.log_probabilities(PeftModel.from_pretrained(tiny.load(base), adapter.path))
    with vllm.engine(argv, tmp_path) as engine:
        served = engine.log_probabilities(engine.base)
    assert (served - trained).norm() < 0.01 * (trained - untrained).norm()


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "fp32", "merge": True}])
def test_a_wrong_dtype(adapter, tmp_path, options):
    with pytest.raises(UsageError, match="--dtype"):
        fix(adapter.path, out=tmp_path / "out", **options)
