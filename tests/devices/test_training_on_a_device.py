"""The callback in bfloat16 on one GPU with NCCL, and the same on a CPU with gloo."""

import functools

import pytest

from tests.support import devices, saved, scenarios, tiny

pytestmark = pytest.mark.slow

NEEDS = {"ddp": [], "4-bit": ["bitsandbytes"], "fsdp2-full": [], "fsdp2-sharded": [], "zero3": ["deepspeed"]}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    base = tiny.save_base(tmp_path_factory.mktemp("base"), intermediate_size=128)

    @functools.cache
    def run(device, *modes):
        names = [f"train@{mode}@{which}" for mode in modes for which in ("stock", "ours")]
        folder = tmp_path_factory.mktemp(device)
        variables = devices.variables(device)
        return scenarios.launch("tests.devices.device_ranks", None, 1, base, folder, names, **variables)

    return run


@pytest.mark.parametrize("mode", NEEDS)
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.sweep), devices.GPU])
def test_every_save_has_the_live_weights_and_training_is_unchanged(launch, device, mode):
    devices.require(device, *NEEDS[mode])
    runs = launch(device, *NEEDS) if device == "cpu" else launch(device, mode)  # one failure should not hide the rest
    stock, ours = (runs.seen(f"train@{mode}@{which}") for which in ("stock", "ours"))
    assert ours["place"][0] == device
    assert ("gloo" if device == "cpu" else "nccl") in ours["place"][1]
    assert ours["losses"] == stock["losses"]
    saved.assert_bit_equal(ours["weights"][4], stock["weights"][4])

    folder = runs.folder / f"train@{mode}@ours"
    for place, step in [("checkpoint-2", 2), ("checkpoint-4", 4), (".", 4)]:
        saved.assert_servable(folder / place, saved.as_saved(ours["weights"][step]))
    manifest = saved.manifest(folder)
    assert manifest["training"]["sharding"] == (mode.split("-")[0] if mode.startswith(("zero", "fsdp")) else "none")
    assert manifest["training"]["quantization"] == ("bitsandbytes" if mode == "4-bit" else None)
    assert manifest["probe"]["dtype"] == "bfloat16"
    assert manifest["training"]["rows"]["result"] == "same"
    assert manifest["training"]["forward_pass"]["result"] == "same"
    assert manifest["base_weights"]["differing"] == 0
    assert not [line for line in ours["log"] if line.startswith("ERROR")]


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.sweep), devices.GPU])
def test_a_hook_that_changes_the_output_is_found(launch, device):
    devices.require(device)
    manifest = saved.manifest(launch(device, "hooked").folder / "train@hooked@ours")
    assert manifest["training"]["forward_pass"]["result"] == "differs"
    assert manifest["verdict"] == "unservable"
