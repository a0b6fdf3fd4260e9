"""Real DeepSpeed ranks. `zero3_ranks.py` holds what they run."""

import shutil
import urllib.error

import pytest
from safetensors.torch import load_file

from servable_lora import verify
from tests.support import saved, scenarios, tiny
from tests.support.adapters import WEIGHTS, Folder
from tests.support.repairs import fixed, refusal
from tests.support.sampling import Sample

pytestmark = pytest.mark.slow

SCENARIOS = (
    "stock undisturbed every_save resumed resumed_stock traffic gather_off offload public_route failed_gather "
    "modules_to_save embedding_lora resized mixed_dtypes refused stock_float16"
)
SAMPLE = Sample(left_out=r"gather_off|offload|public_route|resized|embedding_lora|mixed_dtypes|float16")

LAUNCHES = [("train", 2), *(pytest.param(each, marks=pytest.mark.sweep) for each in [("train", 3), ("oldest", 2)])]


@pytest.fixture(scope="module", params=LAUNCHES, ids=lambda p: f"{p[0]}-{p[1]}")
def runs(request, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero3")
    chosen = SAMPLE.scenarios(request, SCENARIOS.split())
    return scenarios.launch("tests.training.sharding.zero3_ranks", *request.param, base, folder, chosen)


def final(runs, scenario):
    return saved.as_saved(runs.seen(scenario)["weights"])


def test_without_the_callback_save_pretrained_writes_empty_tensors(runs, engine):
    folder = runs.folder / "stock/by-hand"
    empty = {name for name, tensor in load_file(folder / WEIGHTS).items() if tensor.shape == (0,)}
    assert empty == {name for name, tensor in final(runs, "stock").items() if tensor.numel() > 1000} != set()
    assert Folder(folder).outcome() == ("unservable", "empty-tensor")
    with pytest.raises(urllib.error.HTTPError) as rejection:
        engine.load(folder)
    assert b"tuple index out of range" in rejection.value.read()


@pytest.mark.parametrize("scenario", SAMPLE.cases(["stock", "stock_float16"]))
def test_fix_rebuilds_them_from_the_shards_and_vllm_serves_the_result(runs, base, engine, tmp_path, scenario):
    folder = runs.folder / scenario
    result, _ = fixed(folder / "by-hand", tmp_path / "out", shards=folder / "checkpoint-4")
    saved.assert_holds(result.path, final(runs, scenario))
    trained = tiny.lora_model(base)
    trained.load_state_dict(runs.seen(scenario)["weights"])
    assert engine.error(engine.load(result.path), tiny.log_probabilities(trained)) < 1e-3
    assert "from another step" in refusal(folder / "by-hand", tmp_path / "stale", shards=folder / "checkpoint-2")

    partial = shutil.copytree(folder / "checkpoint-4", tmp_path / "partial")
    (lost := next(partial.glob("*/*rank_1_*optim_states.pt"))).unlink()
    assert f"{lost.name} is missing" in refusal(folder / "by-hand", tmp_path / "incomplete", shards=partial)


def test_a_sample_on_the_oldest_stack(base, tmp_path):
    runs = scenarios.launch("tests.training.sharding.zero3_ranks", "oldest", 2, base, tmp_path, ["every_save"])
    test_every_checkpoint_equals_an_independent_gather(runs)


def test_the_shards_are_uneven(runs):
    assert any(tensor.numel() % runs.ranks for tensor in final(runs, "stock").values())


def test_every_checkpoint_equals_an_independent_gather(runs):
    checkpoints = runs.seen("every_save")["checkpoints"]
    assert {2, 4} <= checkpoints.keys()
    for step, weights in checkpoints.items():
        folder = runs.folder / f"every_save/checkpoint-{step}"
        saved.assert_servable(folder, saved.as_saved(weights))
        saved.assert_servable(runs.folder / f"every_save/by-hand/save-{step}", saved.as_saved(weights))
        training = saved.manifest(folder)["training"]
        assert training["step"] == step
        assert training["sharding"] == "zero3"
        assert training["world_size"] == runs.ranks


@pytest.mark.parametrize("name", ["all-ranks", "rank-0", "after-reading", "own-state", "ungathered-state", ".."])
def test_saves_after_training_equal_an_independent_gather(runs, name):
    saved.assert_servable(runs.folder / "every_save/by-hand" / name, saved.as_saved(runs.seen("every_save")["final"]))


@pytest.mark.parametrize("name", ["step-3", "after-edit", "after-shard-write"])
def test_without_a_current_copy_nothing_is_written(runs, name):
    folder = runs.folder / "every_save/by-hand" / name
    assert not folder.exists()
    assert sum(
        line.startswith(f"ERROR No weights were written to {folder}:") for line in runs.seen("every_save")["log"]
    )


def test_save_model_gathers_weights_that_changed_after_training(runs):
    saved.assert_servable(runs.folder / "every_save/by-hand/edited", saved.as_saved(runs.seen("every_save")["edited"]))


def test_vllm_reproduces_the_trained_model(runs, base, engine):
    seen = runs.seen("undisturbed")
    name = engine.load(runs.folder / "undisturbed")
    # The ranks' own forward pass is in bfloat16. Their weights in float32 give a reference without that noise.
    trained = tiny.lora_model(base)
    trained.load_state_dict(seen["weights"])
    assert engine.error(name, tiny.log_probabilities(trained)) < 1e-3
    assert engine.error(name, seen["probe"]) < 0.1


@pytest.mark.parametrize(("ours", "theirs"), [("undisturbed", "stock"), ("resumed", "resumed_stock")])
def test_training_is_bit_identical_with_and_without_the_callback(runs, ours, theirs):
    assert len(runs.seen(ours)["losses"]) == 4
    assert runs.seen(ours)["losses"] == runs.seen(theirs)["losses"]
    saved.assert_bit_equal(runs.seen(ours)["weights"], runs.seen(theirs)["weights"])


def test_a_resumed_run_ends_where_the_unbroken_one_did(runs):
    saved.assert_servable(runs.folder / "resumed/checkpoint-4", final(runs, "undisturbed"))


def test_one_line_a_save_from_the_writing_rank_alone(runs):
    log = runs.seen("undisturbed")["log"]
    assert log.pop(2).startswith("INFO Servable: 2 of 2 checkpoints.")
    assert log.pop().startswith("INFO The final adapter is")
    assert [line.split()[:2] for line in log] == [
        ["INFO", str(runs.folder / "undisturbed" / name)] for name in ("checkpoint-2", "checkpoint-4", "")
    ]
    assert runs.seen("undisturbed", rank=1)["log"] == []


def test_only_the_adapter_moves_and_in_buckets(runs):
    messages = runs.seen("traffic")["messages"]
    want = final(runs, "traffic")
    size = sum(tensor.nbytes for tensor in want.values())
    assert len(messages["default"]) == 1
    assert size <= messages["default"][0] <= 1.05 * size
    assert max(messages["small"]) <= 1001
    assert sum(messages["small"]) == messages["default"][0]
    for folder in messages:
        saved.assert_servable(runs.folder / "traffic" / folder, want)


@pytest.mark.sweep
@pytest.mark.parametrize("scenario", ["gather_off", "offload", "public_route"])
@pytest.mark.parametrize("folder", ["checkpoint-2", "by-hand", ""])
def test_other_deepspeed_settings(runs, scenario, folder):
    saved.assert_servable(runs.folder / scenario / folder, final(runs, scenario))


@pytest.mark.sweep
def test_the_public_route_warns_once(runs):
    assert sum(line.startswith("WARNING") for line in runs.seen("public_route")["log"]) == 1


def test_a_rank_without_memory_for_our_gather_leaves_the_save_to_deepspeed(runs):
    for folder in ("checkpoint-2", ""):
        saved.assert_servable(runs.folder / "failed_gather" / folder, final(runs, "failed_gather"))
    assert sum("The trainer's own gather is used" in line for line in runs.seen("failed_gather")["log"]) == 1


@pytest.mark.parametrize(
    ("scenario", "also_saved", "rules"),
    [
        ("modules_to_save", [], ["saved-module"]),
        pytest.param(
            "resized", ["lm_head.weight", "model.embed_tokens.weight"], ["new-vocabulary"], marks=pytest.mark.sweep
        ),
        pytest.param("embedding_lora", ["model.embed_tokens.base_layer.weight"], [], marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("folder", ["checkpoint-2", "by-hand", ""])
def test_whole_modules_are_gathered_too(runs, scenario, also_saved, rules, folder):
    weights = runs.seen(scenario)["weights"]
    extra = {name: weights[name] for name in (f"base_model.model.{name}" for name in also_saved)}
    saved.assert_holds(runs.folder / scenario / folder, final(runs, scenario) | extra)
    assert [finding.rule for finding in verify(runs.folder / scenario / folder).adapters[-1].findings] == rules


@pytest.mark.sweep
def test_mixed_dtypes(runs):
    seen = runs.seen("mixed_dtypes")
    saved.assert_bit_equal(seen["after"], seen["before"])


def test_preflight_stops_every_rank(runs):
    for rank in range(runs.ranks):
        seen = runs.seen("refused", rank)
        assert "modules_to_save" in seen["error"]
        assert seen["step"] == 0
