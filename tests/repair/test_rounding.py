import pytest
import torch
from safetensors.torch import load_file

from servable_lora import UsageError, fix
from tests.support.adapters import Folder
from tests.support.repairs import dense_updates, refusal, run_printed_repair


def really_kept(base, adapter, merged):
    before, after = (load_file(folder / "model.safetensors") for folder in (base, merged))
    updates = {f"{name.removeprefix('base_model.model.')}.weight": u for name, u in dense_updates(adapter).items()}
    errors = (after[key].double() - before[key].double() - update for key, update in updates.items())
    return 1 - float(sum(e.square().sum() for e in errors) / sum(u.square().sum() for u in updates.values()))


@pytest.mark.parametrize(("alpha", "rules"), [(14, []), (0.2, ["rounded-update"])])
def test_the_share_that_survives_is_reported(base, adapter, tmp_path, alpha, rules):
    (report,) = fix(adapter.configure(lora_alpha=alpha).path, out=tmp_path / "out", merge=True).adapters
    assert [finding.rule for finding in report.findings] == rules
    assert report.repairs[0].kept["bfloat16"] == pytest.approx(really_kept(base, adapter, tmp_path / "out"), abs=0.01)


def test_an_update_that_would_be_lost_is_offered_a_wider_type(base, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "survives rounding to bfloat16" in refusal(
        adapter.configure(lora_alpha=0.01).path, tmp_path / "o", merge=True
    )
    assert "float32" in fix(adapter.path, out=tmp_path / "o", merge=True).adapters[0].findings[0].fix
    command, out = run_printed_repair(adapter.put({"base_model.model.model.norm.weight": torch.ones(64) + 1e-4}).path)
    assert ("float32" in command, really_kept(base, adapter, out) > 0.999) == (True, True)
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {torch.float32}
    assert Folder(out).report().serve.argv[-2:] == ("--dtype", "float32")
    assert Folder(out).outcome(vllm_args="--port 1") == ("servable", "rounded-update")


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "fp32", "merge": True}])
def test_a_wrong_dtype(adapter, tmp_path, options):
    with pytest.raises(UsageError, match="--dtype"):
        fix(adapter.path, out=tmp_path / "out", **options)
