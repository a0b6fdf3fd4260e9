"""Faults on one of two real ranks, and saves and templates that once harmed a run. `faults_ranks.py` holds the runs."""

import hashlib

import pytest
import torch

from servable_lora import verify
from tests.support import saved, scenarios, systems
from tests.support.adapters import WEIGHTS, Folder
from tests.support.sampling import Sample, in_the_sweep

RANKS = "tests.training.sharding.faults_ranks"
SHARDED = ["zero3", "fsdp1-full", "fsdp2-sharded"]
PROBE_FAULTS = [f"{mode}@{rank}" for mode in SHARDED for rank in (0, 1)]
SAVES = 6
SCENARIOS = [
    *(f"stock@{mode}" for mode in SHARDED),
    *(f"probe_fails@{fault}" for fault in PROBE_FAULTS),
    *(f"pissa_start_fails@{mode}" for mode in ("zero3", "fsdp2-sharded")),
    *(f"evaluation_then_public_gather@{who}" for who in ("stock", "ours")),
    *(f"over_an_older_adapter@{mode}" for mode in ("ddp", "zero3")),
    "own_gather_and_staging_fails@zero3",
    "selected_adapters@ddp",
    *(f"chat_template@{run}" for run in ("random@stock", "random@ours", "endless@ours")),
    "slow_smoke_test@ddp",
    "weight_sync@fsdp2-full",
    "merges_and_unmerges@zero3",
]
SAMPLE = Sample(
    left_out=r"fsdp1-full|zero3@0$|fsdp2-sharded(@[01])?$|(ddp|sharded)(@0)?@6|evaluation|own_gather|selected"
    r"|chat_template|slow_smoke|weight_sync|merges|older_adapter|pissa_start"
)


@pytest.fixture(scope="module")
def runs(request, base, tmp_path_factory):
    chosen = SAMPLE.scenarios(request, [*SCENARIOS, *with_faults(["ddp", *SHARDED], 0, SAVES)])
    return scenarios.launch(RANKS, "train", 2, base, tmp_path_factory.mktemp("faults"), chosen)


def assert_same_training(ours, stock):
    assert ours["losses"] == stock["losses"] != []
    saved.assert_bit_equal(ours["weights"], stock["weights"])


@pytest.mark.parametrize("fault", SAMPLE.cases(PROBE_FAULTS))
def test_out_of_memory_in_our_forward_pass_costs_only_its_log_probabilities(runs, fault):
    seen = runs.seen(f"probe_fails@{fault}")
    folder = runs.folder / f"probe_fails@{fault}"
    assert_same_training(seen, runs.seen(f"stock@{fault[:-2]}"))
    for step in (2, 4):
        saved.assert_holds(folder / f"checkpoint-{step}", saved.as_saved(seen["checkpoints"][step]))
    assert [bool(saved.manifest(folder / f"checkpoint-{step}")["probe"]) for step in (2, 4)] == [False, True]
    assert sum(f"on rank {fault[-1]}, OutOfMemoryError" in line for line in seen["log"]) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["zero3", "fsdp2-sharded"])
def test_a_failure_before_the_initial_adapter_is_gathered(runs, mode):
    seen = runs.seen(f"pissa_start_fails@{mode}")
    folder = runs.folder / f"pissa_start_fails@{mode}"
    saved.assert_holds(folder / "checkpoint-2", saved.as_saved(seen["weights"]))
    assert "keep the initial adapter (RankError: on rank 1, MemoryError" in seen["log"][0]


@pytest.mark.sweep
def test_the_public_gather_right_after_an_evaluation(runs):
    ours, stock = (runs.seen(f"evaluation_then_public_gather@{who}") for who in ("ours", "stock"))
    assert any(".lora_" in name for name in ours["in_flight"]), "the evaluation left no prefetch running"
    assert_same_training(ours, stock)
    saved.assert_servable(
        runs.folder / "evaluation_then_public_gather@ours/checkpoint-6", saved.as_saved(ours["weights"])
    )


@pytest.mark.parametrize("mode", SAMPLE.cases(["ddp", "zero3"], "older_adapter@"))
def test_a_save_on_another_rank_writes_its_weights_or_says_that_it_did_not(runs, mode):
    name = f"over_an_older_adapter@{mode}"
    final = saved.as_saved(runs.seen(name)["weights"])
    folder = runs.folder / name
    log = runs.seen(name, rank=1)["log"]
    saved.assert_servable(folder / "all-ranks", final)
    errors = [line for line in log if line.startswith("ERROR")]
    if mode == "ddp":
        saved.assert_holds(folder / "rank-1", final)
        assert errors == []
        assert Folder(folder / "rank-1").outcome() == ("servable",)
    else:
        assert [line.partition(": ")[0] for line in errors] == [f"ERROR No weights were written to {folder}/rank-1"]
        assert saved.manifest(folder / "rank-1")["training"]["step"] == 2


@pytest.mark.parametrize("mode", SAMPLE.cases(["ddp", "zero3"], "older_adapter@"))
def test_a_pickle_is_not_hidden_by_an_older_safetensors_file(runs, mode):
    name = f"over_an_older_adapter@{mode}"
    folder = runs.folder / name / "pickled"
    assert list(saved.manifest(folder)["files"]) == ["adapter_config.json", "adapter_model.bin"]
    saved.assert_bit_equal(torch.load(folder / "adapter_model.bin"), saved.as_saved(runs.seen(name)["weights"]))
    assert (folder / f"{WEIGHTS}.old").read_bytes() == (runs.folder / name / "checkpoint-2" / WEIGHTS).read_bytes()
    assert Folder(folder).outcome() == ("servable",)


@pytest.mark.sweep
def test_our_own_fault_does_not_cost_weights_that_the_user_has_gathered(runs):
    name = "own_gather_and_staging_fails@zero3"
    saved.assert_servable(runs.folder / name, saved.as_saved(runs.seen(name)["weights"]))


@pytest.mark.sweep
def test_saving_one_adapter_leaves_the_other_s_manifest_and_export(runs):
    weights = runs.seen("selected_adapters@ddp")["weights"]
    folder = runs.folder / "selected_adapters@ddp"
    saved.assert_servable(folder / "export/latest", saved.as_saved(weights))
    saved.assert_servable(folder / "export/second/latest", saved.as_saved(weights, "second"))
    assert saved.manifest(folder)["adapter_path"] == "."


@pytest.mark.sweep
def test_a_template_that_draws_random_numbers(runs):
    ours, stock = (runs.seen(f"chat_template@random@{who}") for who in ("ours", "stock"))
    assert_same_training(ours, stock)
    assert ours["next_draw"] == stock["next_draw"]
    assert Folder(runs.folder / "chat_template@random@ours/checkpoint-4").outcome() == ("servable", "prompt-flag")


@pytest.mark.sweep
def test_a_template_that_never_ends(runs):
    assert_same_training(runs.seen("chat_template@endless@ours"), runs.seen("chat_template@random@stock"))
    outcome = Folder(runs.folder / "chat_template@endless@ours/checkpoint-4").outcome()
    assert outcome == ("inconclusive", "uncompared-prompt")


@pytest.mark.sweep
def test_a_slow_smoke_test_ends_before_any_process_group_gives_up(runs):
    for name in ("checkpoint-2", "."):
        manifest = saved.manifest(runs.folder / "slow_smoke_test@ddp" / name)
        assert manifest["verdict"] == "inconclusive"
        assert manifest["smoke"]["outcome"] == "not-run"


@pytest.mark.sweep
def test_trl_s_weight_syncs_are_written_but_not_verified_or_exported(runs):
    seen = runs.seen("weight_sync@fsdp2-full")
    folder = runs.folder / "weight_sync@fsdp2-full"
    saved.assert_holds(folder / ".vllm_lora/v4", saved.as_saved(seen["weights"]))
    assert seen["log"] == []
    assert list(folder.rglob("servable_manifest.json")) == []


@pytest.mark.sweep
def test_merging_and_unmerging_in_bfloat16_is_reported(runs):
    assert Folder(runs.folder / "merges_and_unmerges@zero3/checkpoint-4").outcome() == ("servable", "base-drift")


def with_faults(modes, seed, saves):
    return [name for mode in modes for name in (f"stock@{mode}@{saves}", f"random_faults@{mode}@{seed}@{saves}")]


def assert_nothing_is_vouched_for_wrongly(folder):
    for path in (
        path for path in folder.rglob("servable_manifest.json") if "/." not in str(path.relative_to(folder.parent))
    ):
        manifest = saved.manifest(path.parent)
        if (manifest["verdict"], manifest["files"]) == ("unservable", {}):  # the checkpoint has only FSDP's shards
            continue
        saved.assert_holds(
            path.parent, saved.as_saved(torch.load(folder / f"weights-{manifest['training']['step']}.pt"))
        )
        assert manifest["files"][WEIGHTS]["sha256"] == hashlib.sha256(path.with_name(WEIGHTS).read_bytes()).hexdigest()
    for report in verify(folder).adapters:
        if report.verdict == "servable":
            saved.assert_holds(folder / report.path, saved.as_saved(torch.load(folder / f"weights-{report.step}.pt")))


def assert_unharmed(runs, mode, seed, saves):
    name = f"random_faults@{mode}@{seed}@{saves}"
    assert_same_training(runs.seen(name), runs.seen(f"stock@{mode}@{saves}"))
    faults = [step for rank in (0, 1) for step in runs.seen(name, rank)["faults"]]
    assert len(faults) > saves / 4
    for step in range(1, saves + 1):
        checkpoint = runs.folder / name / f"checkpoint-{step}"
        assert (checkpoint / "trainer_state.json").exists()
        # With FSDP's sharded state dict, the stock trainer writes shards and no adapter.
        if not (mode.endswith("sharded") and step in faults and not (checkpoint / WEIGHTS).exists()):
            saved.assert_holds(checkpoint, saved.as_saved(torch.load(checkpoint.with_name(f"weights-{step}.pt"))))
    assert_nothing_is_vouched_for_wrongly(runs.folder / name)


@pytest.mark.parametrize("mode", ["zero3", *in_the_sweep("ddp", "fsdp1-full", "fsdp2-sharded")])
def test_a_random_step_of_a_save_fails_on_a_random_rank(runs, mode):
    assert_unharmed(runs, mode, 0, SAVES)


@pytest.mark.sweep
@pytest.mark.parametrize(("seed", "mode"), list(enumerate([*SHARDED, "ddp"], 1)))
def test_many_more_steps_fail(base, tmp_path, seed, mode):
    """Counting every call makes a save take seconds, so each mode needs its own launch to stay in the time limit."""
    assert_unharmed(scenarios.launch(RANKS, "train", 2, base, tmp_path, with_faults([mode], seed, 50)), mode, seed, 50)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("mode", ["ddp", *SHARDED])
def test_a_random_rank_is_killed_at_a_random_step_of_a_save(base, tmp_path, mode, seed):
    name = f"random_faults@{mode}@{seed}@8@kill"
    process = systems.start([*systems.torchrun("train", 2), "-m", RANKS, base, tmp_path, name], tmp_path / "log")
    systems.finish(process, tmp_path / "log", succeeds=False, seconds=300)
    assert "SIGKILL" in (tmp_path / "log").read_text()
    for step in (1, 2):
        weights = torch.load(tmp_path / name / f"weights-{step}.pt")
        saved.assert_servable(tmp_path / name / f"checkpoint-{step}", saved.as_saved(weights))
    assert verify(tmp_path / name / "export/latest").verdict == "servable"
    assert_nothing_is_vouched_for_wrongly(tmp_path / name)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["ddp", *SHARDED])
def test_a_random_step_of_the_comparisons_fails_on_a_random_rank(base, tmp_path, mode):
    name = f"comparison_fails@{mode}@10"
    runs = scenarios.launch(RANKS, "train", 2, base, tmp_path, [name])
    undisturbed, *others = runs.seen(name)["runs"]
    assert sum(run["fired"] for rank in (0, 1) for run in runs.seen(name, rank)["runs"]) >= 5
    for number, run in enumerate(others, 1):
        assert_same_training(run, undisturbed)
        saved.assert_holds(tmp_path / name / f"{number}/checkpoint-4", saved.as_saved(run["weights"]))
