import json
import shlex

import pytest
from click.testing import CliRunner

from servable_lora import verify
from servable_lora.cli import app


def repair(*words):
    lines = CliRunner().invoke(app, ["verify", *map(str, words)], catch_exceptions=False).stdout.splitlines()
    return next(shlex.split(line)[1:] for line in lines if line.startswith("  servable-lora fix"))


@pytest.mark.parametrize("place", ["..", "."])
def test_the_printed_repair_runs_as_it_stands(adapter, base, monkeypatch, place):
    adapter.rename(".mlp.", "._orig_mod.mlp.").configure(base_model_name_or_path="/elsewhere")
    monkeypatch.chdir(adapter.path / place)
    (adapter.path.parent / "fixed").mkdir()
    words = repair(adapter.path, "--base", base, "--vllm-args", "--enable-lora --api-key hush")
    assert "hush" not in str(words)
    assert CliRunner().invoke(app, words).exit_code == 0
    assert verify(adapter.path.parent / "fixed-2").verdict == "servable"


@pytest.mark.parametrize(
    ("state", "known"),
    [({}, True), ({"max_steps": 5}, False), ({"best_model_checkpoint": "run/checkpoint-2"}, False)],
)
def test_a_checkpoint_is_named_only_if_it_has_the_final_weights(adapter, tmp_path, state, known):
    run = adapter.copy(tmp_path / "run").store({}).path
    last = adapter.copy(run / "checkpoint-4").path
    (last / "trainer_state.json").write_text(json.dumps({"global_step": 4, "max_steps": 4} | state))
    assert repair(run)[2:4] == ["--shards", str(last) if known else "CHECKPOINT"]
