import hashlib
import json
import shutil

import jsonschema
import pytest
import transformers

from servable_lora import ServableLoRA, UsageError, verify
from servable_lora.engines.choice import EngineChoices
from servable_lora.workflows.serving import NamedAdapter, plan_serving
from tests.support import saved, systems, tiny, vllm
from tests.support.adapters import Q_B, Folder
from tests.support.repairs import fixed, refusal

MANIFEST = "servable_manifest.json"


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """A run on a base of its own, which is then removed, as it would be on another machine."""
    root = tmp_path_factory.mktemp("manifest")
    own_base = shutil.copytree(base, root / "base")
    callback = ServableLoRA(vllm="0.33", vllm_args="--enable-lora --api-key hunter2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tiny.trainer(tiny.lora_model(own_base), root / "out", [callback], tokenizer).train()
    shutil.rmtree(own_base)
    return Folder(root / "out/checkpoint-4")


@pytest.fixture
def moved(trained, tmp_path):
    return trained.copy(tmp_path / "moved")


def test_it_follows_the_published_schema(trained):
    schema = json.loads((systems.ROOT / "docs/manifest.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(saved.manifest(trained.path), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(saved.manifest(trained.path) | {"verdict": "fine"}, schema)


def test_what_it_records(trained):
    manifest = saved.manifest(trained.path)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        content = (trained.path / name).read_bytes()
        assert manifest["files"][name] == {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    assert manifest["verdict"] == "servable"
    assert manifest["adapter_path"] == "."
    assert manifest["training"]["step"] == 4
    assert manifest["lora"]["r"] == 7
    assert manifest["base"]["architecture"] == "LlamaForCausalLM"
    assert manifest["target"] == {"vllm": "0.33.0", "source": "given", "args": ["--enable-lora"], "cpu_build": False}
    assert manifest["serve"]["argv"][3:] == ["--enable-lora", "--lora-modules", "checkpoint-4=."]
    assert manifest["prompt"]["chat_template_sha256"] == hashlib.sha256(tiny.CHAT_TEMPLATE.encode()).hexdigest()
    assert manifest["libraries"]["transformers"] == transformers.__version__


def test_it_holds_no_secret_and_no_adapter_path(trained):
    text = (trained.path / MANIFEST).read_text()
    assert "hunter2" not in text
    assert str(trained.path.parent) not in text


def test_a_moved_folder_verifies_without_its_base_and_for_the_recorded_version(moved):
    report = moved.report()
    assert report.verdict == "servable"
    assert report.target == "0.33.0"
    assert report.step == 4
    assert report.serve.argv[-1] == f"moved={moved.path}"


def test_changed_weights_are_noticed(moved):
    assert moved.put({Q_B: moved.tensors[Q_B] * 2}).outcome() == ("unservable", "manifest-mismatch")


def test_a_changed_config_is_noticed(moved):
    assert moved.configure(lora_alpha=1).outcome() == ("unservable", "manifest-mismatch")
    assert "changed: adapter_config.json" in moved.report().findings[0].message


@pytest.mark.parametrize(
    "changes",
    [
        {"schema_version": 2},
        {"adapter_path": "../other"},
        {"adapter_path": "/"},
        {"files": {"../x": {"size": 0, "sha256": ""}}},
        None,
    ],
)
def test_a_manifest_that_cannot_be_used_prevents_a_pass(moved, base, changes):
    (moved.path / MANIFEST).write_text(json.dumps(saved.manifest(moved.path) | changes) if changes else "{")
    assert moved.outcome(base=base) == ("inconclusive", "unreadable-manifest")


@pytest.mark.parametrize(
    "fields",
    [
        {"id": "--trust-remote-code"},
        {"revision": "--trust-remote-code"},
        {"id": f"/a/models---x/snapshots/{'ab' * 20}"},
    ],
)
def test_nothing_in_a_manifest_becomes_a_flag(moved, fields):
    manifest = saved.manifest(moved.path)
    (moved.path / MANIFEST).write_text(json.dumps(manifest | {"base": manifest["base"] | fields}))
    argv = [word for each in verify(moved.path).adapters if each.serve for word in each.serve.argv]
    assert {word for word in argv if word.startswith("-")} <= {"--enable-lora", "--lora-modules"}


def test_serve_refuses_a_base_that_is_gone(moved):
    with pytest.raises(UsageError, match="not on this machine"):
        plan_serving([NamedAdapter.find(str(moved.path))], [], None, EngineChoices())


def test_a_given_config_does_not_excuse_other_changes(trained, tmp_path):
    copy = trained.copy(tmp_path / "copy")
    other = trained.copy(tmp_path / "other").configure(lora_alpha=1)
    assert "another lora_alpha" in refusal(copy.path, tmp_path / "out", config=other.path)
    assert fixed(other.path, tmp_path / "restored", config=trained.path)[0].config["lora_alpha"] == 14
    copy.put({Q_B: 2 * copy.tensors[Q_B]})
    assert "not those that were saved" in refusal(copy.path, tmp_path / "out", config=trained.path)


def test_fields_from_a_later_release_are_passed_over(moved):
    (moved.path / MANIFEST).write_text(json.dumps(saved.manifest(moved.path) | {"novelty": 1}))
    assert moved.outcome() == ("servable",)


def test_an_embedding_copy_cannot_be_compared_without_the_base(base, tmp_path):
    own_base = shutil.copytree(base, tmp_path / "base")
    tiny.trainer(tiny.lora_model(own_base, target_modules=["lm_head"]), tmp_path, [ServableLoRA()]).train()
    shutil.rmtree(own_base)
    assert Folder(tmp_path / "checkpoint-2").outcome() == ("inconclusive", "uncompared-embedding")


@pytest.mark.slow
@pytest.mark.sweep
def test_its_command_serves_the_trained_model_after_a_move(tmp_path):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=True)
    model = tiny.lora_model(base, r=24, target_modules=["embed_tokens", "lm_head", "q_proj", "down_proj"])
    trainer = tiny.trainer(model, tmp_path / "out", [ServableLoRA(vllm=vllm.VERSION)])
    trainer.train()
    trainer.save_model()
    folder = (tmp_path / "out").rename(tmp_path / "moved, twice")
    with vllm.engine(saved.manifest(folder)["serve"]["argv"], cwd=folder) as engine:
        assert engine.error("out", tiny.log_probabilities(model)) < 1e-3
