"""The callback's smoke tests, on a real engine."""

import contextlib
import threading

import pytest
import torch
import transformers
from peft import get_peft_model

from servable_lora import ServableLoRA, Smoke
from servable_lora.smoke.server_test import ServerTest
from servable_lora.training.integrations.llamafactory import callback_from
from tests.support import saved, scenarios, systems, tiny
from tests.support.adapters import Folder
from tests.support.faults import without_peft

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _only_the_recorded_probe(monkeypatch):
    without_peft(monkeypatch)


class Times(transformers.TrainerCallback):
    def __init__(self, output):
        self.output = output
        self.seen = {}

    def on_save(self, args, state, control, **kwargs):
        self.seen = self.now()

    def now(self):
        return {path.name: path.stat().st_mtime_ns for path in self.output.glob("checkpoint-*")}


def outcomes(output, *names):
    return [(m["verdict"], m["evidence"]) for m in (saved.manifest(output / name) for name in names)]


def test_results_reach_every_manifest_and_the_folders_keep_their_times(base, engine, tmp_path):
    times = Times(tmp_path)
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(smoke=engine.url), times])
    trainer.train()
    assert times.now() == times.seen
    trainer.save_model()
    assert outcomes(tmp_path, "checkpoint-2", "checkpoint-4", ".") == [("servable", "parity")] * 3
    assert Folder(tmp_path / "checkpoint-2").report().evidence == "parity"
    assert Folder(tmp_path / "checkpoint-2").report(vllm="0.35").evidence == "static"
    assert not list(tmp_path.glob("_*"))

    for parameter in trainer.model.parameters():
        parameter.data *= 2 if parameter.requires_grad else 1
    trainer.save_model(tmp_path / "edited")
    assert outcomes(tmp_path, "edited") == [("servable", "effect")]  # the probe is no longer this model's


def test_an_update_that_the_files_do_not_hold_fails_and_leaves_latest(base, engine, tmp_path):
    hooks = contextlib.ExitStack()

    class Rescales(transformers.TrainerCallback):
        """It does so only between the two comparisons of the forward pass, which therefore miss it."""

        def on_train_end(self, *args, **kwargs):
            hooks.close()

        def on_step_begin(self, args, state, control, model, **kwargs):
            for name, module in model.named_modules() if state.global_step == 2 else ():
                if name.endswith("lora_B.default"):
                    hooks.enter_context(module.register_forward_hook(lambda _, given, out: 1.5 * out))

    callback = ServableLoRA(smoke=engine.url, export_dir=tmp_path / "export")
    tiny.trainer(tiny.lora_model(base), tmp_path, [Rescales(), callback]).train()
    assert outcomes(tmp_path, "checkpoint-4", "export/step-4") == [("unservable", "parity")] * 2
    assert Folder(tmp_path / "checkpoint-4").outcome() == ("unservable", "smoke-parity")
    assert (tmp_path / "export/latest").resolve().name == "step-2"


def test_in_the_background_training_goes_on_and_rotation_takes_nothing(base, engine, tmp_path, monkeypatch, caplog):
    released = threading.Event()
    run = ServerTest.run
    monkeypatch.setattr(ServerTest, "run", lambda *args: released.wait(300) and run(*args))

    class Releases(transformers.TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            assert not (tmp_path / "checkpoint-2").exists()
            released.set()

    callback = callback_from({"smoke": {"level": engine.url, "at": "save"}})
    tiny.trainer(tiny.lora_model(base), tmp_path, [Releases(), callback], save_total_limit=1).train()
    assert "checkpoint-2 is servable on vLLM 0.32.0 (parity check: slope 1.000" in caplog.text
    assert outcomes(tmp_path, "checkpoint-4") == [("servable", "parity")]
    assert not list(tmp_path.glob("_*"))


def test_an_exception_in_training_ends_the_background_work(base, engine, tmp_path):
    class Fails(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            raise KeyboardInterrupt

    before = threading.active_count()
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(smoke=Smoke(engine.url, at="save")), Fails()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    systems.eventually(lambda: threading.active_count() <= before and not list(tmp_path.glob("_*")))


def test_pissa_is_compared_with_the_original_base(base, engine, tmp_path):
    model = tiny.lora_model(base, init_lora_weights="pissa")
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.peft_config["default"].init_lora_weights = "pissa"
    trainer = tiny.trainer(model, tmp_path, [ServableLoRA(smoke=engine.url)], save_strategy="no")
    trainer.train()
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert outcomes(tmp_path, "plain") == [("servable", "parity")]


@pytest.mark.sweep
def test_qlora_s_gap_is_reported_and_is_no_failure(base, engine, tmp_path):
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    model = get_peft_model(tiny.load(base, quantization_config=four_bits, device_map="cpu"), tiny.lora_config())
    tiny.trainer(model, tmp_path, [ServableLoRA(smoke=engine.url)], max_steps=2).train()
    manifest = saved.manifest(tmp_path / "checkpoint-2")
    assert manifest["verdict"] == "servable"
    assert manifest["smoke"]["parity"]["floor"] > 0.01
    assert "Quantization changes" in manifest["smoke"]["detail"] + manifest["smoke"]["remedy"]


@pytest.mark.sweep
def test_zero3_with_an_engine_has_parity_and_trains_as_without(base, tmp_path):
    names = ["stock@zero3", "with_engine@zero3"]
    runs = scenarios.launch("tests.training.sharding.modes_ranks", "train", 2, base, tmp_path, names)
    assert outcomes(tmp_path / names[1], "checkpoint-2", ".") == [("servable", "parity")] * 2
    assert runs.seen(names[1])["losses"] == runs.seen(names[0])["losses"]
    saved.assert_bit_equal(*(runs.seen(name)["weights"] for name in names))
