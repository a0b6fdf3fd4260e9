"""The live model's forward pass, held against that of a model built from its files."""

import functools
import threading

import pytest
import torch
import transformers
from peft import get_peft_model
from peft.tuners.lora import LoraLayer
from transformers.models.llama import modeling_llama

from servable_lora import NotServableError, ServableLoRA, fix, verify
from servable_lora.training import comparisons
from servable_lora.training.forward import forward_check
from servable_lora.training.forward.worker import Worker, worker
from tests.support import saved, tiny, zoo
from tests.support.adapters import Folder, as_if_trained

FAULTS = {}
HARMLESS = {}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def fault(layer, stage):
    def add(change):
        FAULTS[change.__name__] = (change, layer, stage)
        return change

    return add


def harmless(change):
    HARMLESS[change.__name__] = change
    return change


def decoder(model):
    return model.get_base_model().model


def lora_layers(model):
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


@fault("model.layers.1", "base")
def a_hook_that_steers(model, monkeypatch):
    decoder(model).layers[1].register_forward_hook(lambda _, given, output: output + 0.2)


@fault("the embedding", "base")
def a_hook_that_scales_the_embedding(model, monkeypatch):
    model.get_input_embeddings().register_forward_hook(lambda _, given, output: output * 1.5)


@fault("model.layers.0", "base")
def a_patched_class(model, monkeypatch):
    def without_gate(self, states):
        return self.down_proj(self.up_proj(states))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", without_gate)


@fault("model.layers.0", "base")
def attention_in_both_directions(model, monkeypatch):
    def mask_nothing(inputs_embeds, **_):
        batch, length, _ = inputs_embeds.shape
        return torch.ones(batch, 1, length, length, dtype=torch.bool)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", mask_nothing)


@fault("model.layers.1", "base")
def a_layer_that_is_skipped(model, monkeypatch):
    decoder(model).layers[1].forward = lambda states, **_: states


@fault("model.layers.1", "base")
def weights_that_were_pruned_after_their_first_values(model, monkeypatch):
    decoder(model).layers[1].mlp.down_proj.base_layer.weight.data[8:, ::2] = 0


@fault(None, "base")
def a_temperature(model, monkeypatch):
    model.get_output_embeddings().register_forward_hook(lambda _, given, logits: logits / 1.5)


@fault("model.layers.0", "base")
def a_second_active_adapter(model, monkeypatch):
    model.add_adapter("tone", tiny.lora_config(init_lora_weights=False))
    model.base_model.set_adapter(["default", "tone"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad = ".default." in name


@fault("model.layers.0", "adapter")
def an_activation_inside_lora(model, monkeypatch):
    for layer in lora_layers(model):
        layer.lora_A["default"].register_forward_hook(lambda _, given, output: torch.tanh(3 * output))


@harmless
def a_part_of_the_rank_that_is_never_trained(model, monkeypatch):
    """Those columns of B stay zero."""
    for layer in lora_layers(model):
        layer.lora_B["default"].register_forward_pre_hook(lambda _, given: given[0] * (torch.arange(7) < 4))


@harmless
def nothing(model, monkeypatch):
    pass


@harmless
def a_hook_that_only_watches(model, monkeypatch):
    norms = []
    for module in model.modules():
        module.register_forward_hook(lambda module, given, output: norms.append(len(given)))


@harmless
def noise_in_training_only(model, monkeypatch):
    def add_noise(module, given, output):
        return output + torch.randn_like(output) if module.training else output

    decoder(model).layers[0].register_forward_hook(add_noise)


@harmless
def equivalent_kernels(model, monkeypatch):
    def fused_norm(self, states):
        return torch.nn.functional.rms_norm(states, states.shape[-1:], self.weight, self.variance_epsilon)

    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", fused_norm)
    model.get_base_model().set_attn_implementation("eager")


@harmless
def a_lora_kernel_with_a_fixed_scale(model, monkeypatch):
    def forward(layer, scale, inputs):
        update = layer.lora_B["default"].weight @ layer.lora_A["default"].weight
        return layer.base_layer(inputs) + inputs @ (scale * update).T.to(inputs.dtype)

    for layer in lora_layers(model):
        layer.forward = functools.partial(forward, layer, layer.scaling["default"])


@harmless
def two_changes_that_cancel_out(model, monkeypatch):
    decoder(model).layers[0].register_forward_hook(lambda _, given, output: output * 4)
    decoder(model).layers[1].register_forward_pre_hook(lambda _, given: given[0] / 4)


@harmless
def rounded_rope_frequencies(model, monkeypatch):
    rotary = decoder(model).rotary_emb
    rotary.inv_freq = rotary.inv_freq.bfloat16()


def train(model, folder, *callbacks, callback=None, **settings):
    """Train at a usual learning rate, at which the adapter's effect is smaller than bfloat16's rounding."""
    usual = {"learning_rate": 1e-4, "save_strategy": "no"}
    trainer = tiny.trainer(model, folder, [callback or ServableLoRA(), *callbacks], **usual | settings)
    trainer.train()
    trainer.save_model()
    return saved.manifest(folder)["training"]["forward_pass"]


@DTYPES
@pytest.mark.parametrize("name", FAULTS)
def test_a_change_in_memory_is_found_in_its_layer(base, tmp_path, monkeypatch, name, dtype):
    change, layer, stage = FAULTS[name]
    model = tiny.lora_model(base, dtype=dtype)
    change(model, monkeypatch)
    found = train(model, tmp_path)
    assert found["result"] == "differs"
    assert found["layer"] == layer
    assert found["stage"] == stage
    (report,) = [row for row in verify(tmp_path).adapters if row.path == str(tmp_path)]
    assert report.verdict == "unservable"
    assert report.findings[0].rule == "other-forward-pass"


@DTYPES
@pytest.mark.parametrize("name", HARMLESS)
def test_what_leaves_the_result_the_same_passes(base, tmp_path, monkeypatch, name, dtype):
    model = tiny.lora_model(base, dtype=dtype)
    HARMLESS[name](model, monkeypatch)
    assert train(model, tmp_path)["result"] == "same"
    assert Folder(tmp_path).outcome() == ("servable",)


@pytest.mark.parametrize(
    "settings",
    [{"bf16": True}, {"neftune_noise_alpha": 15}, {"warmup_steps": 1000}, {"torch_compile_backend": "eager"}],
    ids=str,
)
def test_settings_of_the_trainer_pass(base, tmp_path, settings):
    assert train(tiny.lora_model(base), tmp_path, **settings)["result"] == "same"


@pytest.mark.parametrize(
    "lora",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 50}},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {"init_lora_weights": "pissa", "lora_dropout": 0},
        {"trainable_token_indices": [5, 6], "target_modules": ["q_proj"]},
        {"adapter_name": "named"},
    ],
    ids=lambda lora: next(iter(lora)),
)
def test_kinds_of_lora_pass(base, tmp_path, lora):
    assert train(tiny.lora_model(base, **lora), tmp_path, learning_rate=1e-2)["result"] == "same"


@DTYPES
@pytest.mark.parametrize("name", zoo.SAMPLE.cases([*zoo.NAMES, *zoo.WITH_SHARED_EXPERTS]))
def test_every_architecture_is_rebuilt_from_its_files(tmp_path, name, dtype):
    network = zoo.load(zoo.save(name, tmp_path / "base")).to(dtype)
    model = get_peft_model(network, tiny.lora_config(target_modules=r".*layers.*\.(q_proj|qkv_proj)"))
    assert train(model, tmp_path / "out", callback=ServableLoRA(preflight="off"))["result"] == "same"


def test_lora_on_fused_experts(tmp_path):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = tiny.lora_model(zoo.save("mixtral", tmp_path / "base"), lora_dropout=0, **targets)
    assert train(model, tmp_path / "out")["result"] == "same"


QUANTIZATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("kind", [*QUANTIZATIONS, "stored in nf4"])
def test_a_quantized_base_passes_and_hides_no_change(tmp_path, monkeypatch, kind, is_changed):
    base = tiny.save_base(tmp_path / "base", intermediate_size=128)
    config = transformers.BitsAndBytesConfig(**QUANTIZATIONS[kind.split()[-1]])
    network = tiny.load(base, quantization_config=config, device_map="cpu")
    if kind.startswith("stored"):
        network.save_pretrained(tmp_path / "stored")
        network = tiny.load(tmp_path / "stored", device_map="cpu")
    model = get_peft_model(network, tiny.lora_config())
    if is_changed:
        a_hook_that_steers(model, monkeypatch)
    found = train(model, tmp_path / "out", callback=ServableLoRA(preflight="off"))
    assert found["result"] == ("differs" if is_changed else "same")


def test_only_a_setting_that_the_model_uses_is_passed_to_the_server(base, tmp_path):
    network = tiny.load(base, rms_norm_eps=0.1)
    network.config.rope_parameters = tiny.YARN
    train(get_peft_model(network, tiny.lora_config()), tmp_path)
    assert saved.manifest(tmp_path)["training"]["config_overrides"] == {"rms_norm_eps": 0.1}


def test_dynamic_rope_keeps_its_state(tmp_path, monkeypatch):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    base = tiny.save_base(tmp_path / "base", rope_parameters=rope, max_position_embeddings=10)
    monkeypatch.setattr(comparisons, "_ROW_TOKENS", 8)
    model = tiny.lora_model(base)
    lengths = []

    class Watches(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            lengths.append(int(decoder(model).rotary_emb.max_seq_len_cached))

    train(model, tmp_path / "out", Watches())
    assert lengths == [12] * 4


def test_gradients_that_no_optimizer_uses_change_nothing(base, tmp_path):
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()])
    trainer.create_optimizer()
    decoder(trainer.model).norm.requires_grad_()
    trainer.train()
    assert Folder(tmp_path / "checkpoint-4").outcome() == ("servable",)


class ChangesLater(transformers.TrainerCallback):
    def __init__(self, change):
        self.change = change

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 4:
            self.change(model, None)


@pytest.mark.parametrize("change", [a_hook_that_steers, an_activation_inside_lora])
def test_a_change_after_the_first_steps_is_found_at_the_end(base, tmp_path, caplog, change):
    callback = ServableLoRA(export_dir=tmp_path / "export")
    settings = {"max_steps": 9, "save_strategy": "steps", "save_steps": 3}
    found = train(tiny.lora_model(base), tmp_path, ChangesLater(change), callback=callback, **settings)
    assert found["step"] == 9
    assert "As of step 9, this run's adapter is not servable." in caplog.text
    for folder in (tmp_path / "checkpoint-", tmp_path / "export/step-"):
        verdicts = [saved.manifest(folder.with_name(f"{folder.name}{step}"))["verdict"] for step in (3, 6, 9)]
        assert verdicts == ["servable", "inconclusive", "unservable"]
    assert (tmp_path / "export/latest").resolve().name == "step-3"
    assert f"The newest is {tmp_path}/checkpoint-3." in caplog.text


def test_a_hook_that_is_removed_before_the_end_is_not_forgotten(base, tmp_path):
    model = tiny.lora_model(base)
    hook = decoder(model).layers[0].mlp.register_forward_hook(lambda _, given, output: 3 * output)

    class Removes(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, **kwargs):
            hook.remove()

    trainer = tiny.trainer(model, tmp_path, [Removes(), ServableLoRA()], max_steps=5, save_strategy="no")
    trainer.train()
    trainer.save_model()
    assert Folder(tmp_path).outcome() == ("inconclusive", "uncompared-forward-pass")


def test_a_model_that_has_not_changed_is_compared_once(base, tmp_path):
    assert train(tiny.lora_model(base), tmp_path, max_steps=6)["step"] == 3


def test_no_step_waits_and_an_early_checkpoint_is_completed_at_the_end(base, tmp_path, monkeypatch):
    released = threading.Event()
    run = Worker.run
    monkeypatch.setattr(Worker, "run", lambda *args: released.wait(300) and run(*args))
    monkeypatch.setattr(comparisons, "SAVE_SECONDS", 0)

    class Releases(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            assert Folder(tmp_path / f"checkpoint-{state.global_step}").outcome() == (
                "inconclusive",
                "uncompared-forward-pass",
            )
            if state.global_step == 4:
                released.set()

    callback = ServableLoRA(export_dir=tmp_path / "export")
    tiny.trainer(tiny.lora_model(base), tmp_path, [callback, Releases()]).train()
    assert verify(tmp_path).verdict == "servable"
    assert saved.manifest(tmp_path / "checkpoint-2")["verdict"] == "servable"
    assert (tmp_path / "export/latest").resolve().name == "step-4"


def test_a_child_that_dies_costs_only_the_comparison(base, tmp_path, monkeypatch):
    monkeypatch.setattr("servable_lora.training.forward.worker._MAIN", "no_such_module")
    monkeypatch.setattr(forward_check, "worker", functools.cache(Worker))
    assert train(tiny.lora_model(base), tmp_path)["result"] == "failed"
    assert Folder(tmp_path).outcome() == ("inconclusive", "uncompared-forward-pass")
    assert worker() is not forward_check.worker()


def test_on_failure_ends_the_run(base, tmp_path):
    model = tiny.lora_model(base)
    a_hook_that_steers(model, None)
    with pytest.raises(NotServableError, match="other-forward-pass"):
        train(model, tmp_path, callback=ServableLoRA(on_failure="raise"))


def test_no_repair_hides_it(base, tmp_path):
    model = as_if_trained(tiny.lora_model(base))
    a_hook_that_steers(model, None)
    train(model, tmp_path / "run")
    assert fix(tmp_path / "run", out=tmp_path / "fixed").verdict == "unservable"
    assert fix(tmp_path / "run", out=tmp_path / "merged", merge=True).verdict == "unservable"
