"""Each way of sharding, and each trainer, on two real ranks. `modes_ranks.py` holds what they run."""

import shutil

import pytest
import torch

from tests.support import saved, scenarios, tiny
from tests.support.adapters import WEIGHTS, Folder
from tests.support.repairs import fixed
from tests.support.sampling import Sample

pytestmark = pytest.mark.slow

SHARDED = ["zero3", "fsdp1-full", "fsdp1-sharded", "fsdp1-sharded-flat", "fsdp2-full", "fsdp2-sharded"]
MODES = ["ddp", "zero1", "zero2", *SHARDED]
WITH_SHARD_FILES = [mode for mode in MODES if mode.startswith("zero") or "sharded" in mode]
INEXACT = [mode for mode in MODES if mode.startswith("fsdp")]  # resuming can change the run without the callback too
VARIANTS = [
    *(f"{mode}@{name}" for mode in ("ddp", "zero3") for name in ("sft", "dpo", "grpo", "named", "only-model")),
    *(f"{mode}@checkpointing" for mode in ("ddp", "fsdp1-sharded", "fsdp2-sharded")),
    "zero3@reentrant",  # older DeepSpeed cannot run the other kind of checkpointing on frozen weights
    *(f"{mode}@compiled" for mode in ("ddp", "fsdp2-sharded")),
    *(f"{mode}@best" for mode in ("ddp", "zero3", "fsdp2-sharded")),
]
FAILURES = [f"{mode}@{action}" for mode in ("ddp", "zero3", "fsdp2-sharded") for action in ("stop", "raise")]
FAULTS = ["zero3@disk", "zero3@bug", "fsdp2-sharded@bug"]
PISSA = ["zero3", "fsdp1-full", "fsdp2-sharded"]
STEERED = ["ddp", "zero3", "fsdp1-full", "fsdp2-sharded"]
BY_HAND = ["fsdp1-full", "fsdp2-full"]
SCENARIOS = [
    *(f"pissa@{mode}" for mode in PISSA),
    *(f"{scenario}@{mode}" for mode in MODES for scenario in ("stock", "every_save", "resumed")),
    *(f"resumed@{mode}@stock" for mode in INEXACT),
    *(f"variant@{variant}" for variant in VARIANTS),
    *(f"diverges@{failure}" for failure in FAILURES),
    *(f"our_fault@{fault}" for fault in FAULTS),
    "own_saving@fsdp2-full",
    "between_evaluations@fsdp2-full",
    *(f"between_checkpoints@{mode}" for mode in BY_HAND),
    *(f"steered@{mode}" for mode in STEERED),
    "tensor_parallel",
    "cannot_attach@zero3",
    *(f"second_stage@{mode}" for mode in PISSA),
]
SAMPLE = Sample(
    left_out=r"zero[12]|fsdp1-sharded|fsdp2-full|ddp$|@(grpo|named|only-model|checkpointing|reentrant|compiled|disk)"
    r"|zero3@(sft|dpo|best|raise)|ddp@(best|stop)|fsdp2-sharded@(stop|raise|bug)|tensor_parallel"
    r"|steered@(fsdp|ddp)|(pissa|second_stage)@|ddp@sft|(stock|every_save|resumed)@zero3"
)


def runs_on(stack, scenario):
    """On LLaMA-Factory's stack, TRL cannot run DPO or GRPO by itself, and transformers has no `DistributedConfig`."""
    return stack == "train" or not scenario.endswith(("dpo", "grpo", "tensor_parallel"))


@pytest.fixture(scope="module", params=["train", pytest.param("llamafactory", marks=pytest.mark.sweep)])
def stack(request):
    return request.param


@pytest.fixture(scope="module")
def runs(request, stack, base, engine, tmp_path_factory):
    chosen = [scenario for scenario in SAMPLE.scenarios(request, SCENARIOS) if runs_on(stack, scenario)]
    folder = tmp_path_factory.mktemp("modes")
    tiny.save_base(folder / "even-base", num_key_value_heads=2, intermediate_size=224)  # for tensor parallelism
    return scenarios.launch("tests.training.sharding.modes_ranks", stack, 2, base, folder, chosen, SMOKE_URL=engine.url)


@pytest.mark.parametrize("mode", SAMPLE.cases(MODES, "every_save@"))
def test_every_save_equals_the_live_weights(runs, mode):
    seen = runs.seen(f"every_save@{mode}")
    folder = runs.folder / f"every_save@{mode}"
    assert seen["sharded"] == (mode in SHARDED)
    for step in (2, 4):
        for name in (f"checkpoint-{step}", f"export/step-{step}"):
            saved.assert_servable(folder / name, saved.as_saved(seen["checkpoints"][step]))
    on_rank_0 = ["save-model-on-rank-0"] if mode == "ddp" or "sharded" in mode else []
    for name in ["all-ranks", "rank-0", "export/latest", *on_rank_0]:
        saved.assert_servable(folder / name, saved.as_saved(seen["weights"]))
    saved.assert_holds(folder, saved.as_saved(seen["weights"]))
    assert saved.manifest(folder)["training"]["sharding"] == mode.split("-")[0]
    assert (folder / "tokenizer.json").exists()
    compared = saved.manifest(folder)["base_weights"]
    assert compared["compared"] == 21
    assert compared["differing"] == 0


@pytest.mark.parametrize("mode", SAMPLE.cases(MODES, "every_save@"))
def test_vllm_agrees_with_the_probe_of_the_live_model(runs, mode):
    for name in ("checkpoint-2", "checkpoint-4", "export/latest", "rank-0", "."):
        manifest = saved.manifest(runs.folder / f"every_save@{mode}" / name)
        assert manifest["verdict"] == "servable"
        assert manifest["evidence"] == "parity"
        assert manifest["findings"] == []
        assert manifest["probe"]


@pytest.mark.parametrize("mode", SAMPLE.cases(MODES, "every_save@"))
def test_weights_that_changed_are_never_saved_stale(runs, mode):
    folder = runs.folder / f"every_save@{mode}/after-change"
    assert not folder.exists() if mode in SHARDED else Folder(folder).outcome() == ("unservable", "non-finite")


@pytest.mark.parametrize("mode", SAMPLE.cases(MODES, "every_save@"))
def test_the_rows_and_the_forward_pass_are_compared(runs, mode):
    training = saved.manifest(runs.folder / f"every_save@{mode}")["training"]
    assert training["rows"]["result"] == "same"
    assert training["forward_pass"]["result"] == "same"


@pytest.mark.parametrize("mode", SAMPLE.cases(STEERED, "steered@"))
def test_a_hook_in_a_sharded_model_is_found_and_ends_every_rank(runs, mode):
    steps = [runs.seen(f"steered@{mode}", rank)["step"] for rank in (0, 1)]
    assert steps[0] == steps[1]
    manifest = saved.manifest(runs.folder / f"steered@{mode}/checkpoint-{steps[0]}")
    assert manifest["verdict"] == "unservable"
    assert manifest["training"]["forward_pass"]["layer"] == "model.layers.1"


@pytest.mark.parametrize("mode", SAMPLE.cases(BY_HAND))
def test_a_save_between_checkpoints_that_works_without_the_callback_works_with_it(runs, mode):
    seen = runs.seen(f"between_checkpoints@{mode}")
    for name in ("all-ranks", "own-gather"):
        saved.assert_servable(runs.folder / f"between_checkpoints@{mode}" / name, saved.as_saved(seen["by_hand"]))
    saved.assert_bit_equal(seen["weights"], runs.seen(f"stock@{mode}")["weights"])


@pytest.mark.parametrize("mode", SAMPLE.cases(MODES, "every_save@"))
def test_training_is_bit_identical_and_resumes(runs, mode):
    stock = runs.seen(f"stock@{mode}")
    stock_resumed = runs.seen(f"resumed@{mode}@stock") if mode in INEXACT else stock
    for scenario, want in [("every_save", stock), ("resumed", stock_resumed)]:
        got = runs.seen(f"{scenario}@{mode}")
        assert len(got["losses"]) == 4
        assert got["losses"] == want["losses"]
        saved.assert_bit_equal(got["weights"], want["weights"])


@pytest.mark.parametrize("mode", SAMPLE.cases(["fsdp1-sharded", "fsdp2-sharded"]))
def test_without_the_callback_a_sharded_checkpoint_has_no_adapter(runs, mode):
    assert Folder(runs.folder / f"stock@{mode}/checkpoint-4").outcome() == ("unservable", "no-adapter")


@pytest.mark.parametrize("mode", SAMPLE.cases(WITH_SHARD_FILES, "stock@"))
def test_fix_rebuilds_a_stock_checkpoint_from_its_shards(runs, mode, tmp_path):
    checkpoint = shutil.copytree(runs.folder / f"stock@{mode}/checkpoint-4", tmp_path / "checkpoint")
    (checkpoint / WEIGHTS).unlink(missing_ok=True)
    assert "servable-lora fix" in Folder(checkpoint).report().findings[0].remedy
    result, _ = fixed(checkpoint, tmp_path / "out", config=runs.folder / f"every_save@{mode}")
    saved.assert_holds(result.path, saved.as_saved(runs.seen(f"stock@{mode}")["weights"]))


@pytest.mark.parametrize("mode", SAMPLE.cases(PISSA, "pissa@"))
def test_pissa_is_converted_from_a_sharded_model(runs, mode):
    manifest = saved.manifest(runs.folder / f"pissa@{mode}/checkpoint-2")
    assert manifest["verdict"] == "servable"
    assert manifest["adapter_path"] == "servable/default"
    assert manifest["evidence"] == "parity"


@pytest.mark.parametrize("mode", SAMPLE.cases(PISSA, "pissa@"))
def test_a_second_stage_is_joined_with_the_first_and_merged(runs, mode):
    folder = runs.folder / f"second_stage@{mode}"
    manifest = saved.manifest(folder / "checkpoint-2")
    assert manifest["verdict"] == "servable"
    assert manifest["lora"]["r"] == 15
    assert manifest["repairs"][0]["name"] == "stack"
    assert [repair["name"] for repair in saved.manifest(folder / "merged")["repairs"]] == ["stack", "merge"]


@pytest.mark.parametrize("variant", SAMPLE.cases(VARIANTS))
def test_trainers_and_options(runs, stack, variant):
    if not runs_on(stack, variant):
        pytest.skip(runs_on.__doc__)
    seen = runs.seen(f"variant@{variant}")
    folder = runs.folder / f"variant@{variant}"
    name, inner = ("lora", "lora") if variant.endswith("named") else ("default", ".")
    for step in (2, 4):
        saved.assert_servable(folder / f"checkpoint-{step}" / inner, saved.as_saved(seen["checkpoints"][step], name))
    final = seen["checkpoints"][2 if variant.endswith("best") else 4]
    for place in ("by-hand", "."):
        saved.assert_servable(folder / place / inner, saved.as_saved(final, name))
    assert saved.manifest(folder)["training"]["step"] == (2 if variant.endswith("best") else 4)
    assert not [line for line in seen["log"] if not line.startswith("INFO")]
    (summary,) = (line for line in seen["log"] if "Servable: " in line)
    assert summary.endswith(str(folder / f"checkpoint-{2 if variant.endswith('best') else 4}" / inner))


@pytest.mark.parametrize("failure", SAMPLE.cases(FAILURES))
def test_a_bad_checkpoint_ends_every_rank_and_spares_the_last_good_one(runs, failure):
    folder = runs.folder / f"diverges@{failure}"
    for rank in (0, 1):
        seen = runs.seen(f"diverges@{failure}", rank)
        assert seen["step"] == 4
        assert seen["verdicts"] == [(2, 1.0), (4, 0.0)]
        assert "non-finite" in seen["error"] if failure.endswith("raise") else seen["error"] is None
    assert Folder(folder / "checkpoint-2").outcome() == ("servable",)
    assert (folder / "checkpoint-4/trainer_state.json").exists()


@pytest.mark.parametrize("fault", SAMPLE.cases(FAULTS))
def test_a_fault_of_ours_on_rank_0_costs_no_checkpoint(runs, fault):
    seen = runs.seen(f"our_fault@{fault}")
    folder = runs.folder / f"our_fault@{fault}"
    for step in (2, 4):
        saved.assert_holds(folder / f"checkpoint-{step}", saved.as_saved(seen["checkpoints"][step]))
        assert (folder / f"checkpoint-{step}/trainer_state.json").exists()
    errors = [line for line in seen["log"] if line.startswith("ERROR Could not")]
    assert len(errors) == (3 if "disk" in fault else 2)  # the last manifest is written again, with the probe


def test_if_one_rank_cannot_wrap_the_save_methods_none_does(runs):
    checkpoint = runs.folder / "cannot_attach@zero3/checkpoint-2"
    saved.assert_holds(checkpoint, saved.as_saved(runs.seen("cannot_attach@zero3")["checkpoints"][2]))
    assert not (checkpoint / "servable_manifest.json").exists()


@pytest.mark.sweep
def test_a_subclass_that_saves_for_itself_still_gets_the_whole_model(runs):
    seen = runs.seen("own_saving@fsdp2-full")
    folder = runs.folder / "own_saving@fsdp2-full/checkpoint-2"
    saved.assert_bit_equal(torch.load(folder / "state.pt"), seen["weights"])
    saved.assert_servable(folder, saved.as_saved(seen["weights"]))


@pytest.mark.sweep
def test_a_save_between_evaluations_leaves_the_ranks_in_step(runs, stack):
    first, second = (runs.seen("between_evaluations@fsdp2-full", rank) for rank in (0, 1))
    assert first["gathered"] == second["gathered"] == [stack == "train"] * 2
    assert first["losses"][0] == first["losses"][1]
    assert Folder(runs.folder / "between_evaluations@fsdp2-full/by-hand").outcome() == ("servable",)


@pytest.mark.sweep
def test_a_model_that_one_rank_cannot_run_gets_no_probe(runs, stack):
    if not runs_on(stack, "tensor_parallel"):
        pytest.skip(runs_on.__doc__)
    checkpoint = runs.folder / "tensor_parallel/checkpoint-2"
    saved.assert_holds(checkpoint, saved.as_saved(runs.seen("tensor_parallel")["weights"]))
    assert saved.manifest(checkpoint)["probe"] is None
    assert Folder(checkpoint).outcome() == ("servable",)
