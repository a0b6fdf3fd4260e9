"""No command serves from a folder that checkpoint rotation can delete."""

import logging
from pathlib import Path

import pytest
import transformers

from servable_lora import ServableLoRA, deploy, verify
from tests.support import saved, tiny
from tests.support.adapters import as_if_trained
from tests.support.vllm import engine_command


class ServesTheFirstCheckpoint(transformers.TrainerCallback):
    def __init__(self, engine):
        self.engine = engine
        self.trained = None

    def on_save(self, args, state, control, model, **kwargs):
        if self.trained is None:
            argv = verify(Path(args.output_dir, "checkpoint-2")).adapters[0].serve.argv
            self.engine.load(engine_command(argv)[-1].partition("=")[2], "first")
            self.trained = tiny.log_probabilities(model)


@pytest.mark.slow
@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_server_outlives_the_checkpoint_and_the_last_lines_are_true(base, empty_engine, tmp_path, caplog, exports):
    caplog.set_level(logging.INFO, "servable_lora")
    user = ServesTheFirstCheckpoint(empty_engine)
    run = tmp_path / "run"
    callback = ServableLoRA(export_dir=tmp_path / "exports" if exports else None, vllm="0.99")
    trainer = tiny.trainer(as_if_trained(tiny.lora_model(base)), run, [callback, user], save_total_limit=1)
    trainer.train()
    trainer.save_model()

    assert not (run / "checkpoint-2").exists()
    empty_engine.generate(empty_engine.load(run))  # which evicts the first
    assert empty_engine.error("first", user.trained) < 1e-3

    assert "Servable: 1 of 1 checkpoint." in caplog.text
    command, warning = caplog.messages[-1].splitlines()
    assert command.endswith(f"servable-lora serve {tmp_path / 'exports/step-4' if exports else run}")
    assert "newer-version" in warning
    assert saved.manifest(run / "checkpoint-4")["serve"]["argv"][:3] == ["servable-lora", "serve", "checkpoint-4=."]
    assert not exports or saved.manifest(tmp_path / "exports/step-2")["serve"]["argv"][0] == "vllm"


@pytest.mark.parametrize("place", ["checkpoint-2", "checkpoint-2/second", "global_step_2/actor/lora_adapter"])
@pytest.mark.parametrize("engine", [{}, {"sglang": "1.0.1"}, {"vllm_args": "--enable-lora --max-lora-rank 64"}])
def test_the_command_for_a_checkpoint_names_a_copy_outside_it(adapter, tmp_path, place, engine):
    folder = adapter.copy(tmp_path / "run" / place)
    command = engine_command(folder.report(**engine).serve.argv)
    assert command[0] == ("sglang" if "sglang" in engine else "vllm")
    assert set(engine.get("vllm_args", "").split()) <= set(command)
    copy = Path(command[-1].partition("=")[2])
    assert copy.parent == tmp_path / "_deployed"
    saved.assert_holds(copy, adapter.tensors)


def test_the_chat_template_comes_from_the_copy_too(adapter, tmp_path):
    folder = adapter.copy(tmp_path / "run/checkpoint-2")
    (folder.path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    command = engine_command(folder.report().serve.argv)
    template = Path(command[command.index("--chat-template") + 1])
    assert template.parent.parent == tmp_path / "_deployed"
    assert template.read_text() == "{{ messages[0].content }}"


@pytest.mark.slow
def test_a_run_that_keeps_every_checkpoint_needs_no_copy(base, tmp_path):
    tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], max_steps=2).train()
    assert verify(tmp_path).adapters[0].serve.argv[-1] == f"checkpoint-2={tmp_path}/checkpoint-2"


@pytest.mark.sweep
@pytest.mark.slow
def test_a_running_server_is_never_given_the_checkpoint_itself(adapter, empty_engine, relay, tmp_path):
    folder = adapter.copy(tmp_path / "run/checkpoint-2/second").path
    assert verify(folder, smoke=relay.url).verdict == "servable"
    assert deploy(folder, to=relay.url).verdict == "servable"
    paths = [body["lora_path"] for _, body in relay.seen if "lora_path" in body]
    assert paths
    assert [path for path in paths if "checkpoint-2" in path] == []
