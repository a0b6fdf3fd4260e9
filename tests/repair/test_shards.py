"""Faults in shards. `tests/training/` rebuilds real checkpoints of every kind."""

import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint

from tests.support.adapters import Q_B, WEIGHTS
from tests.support.repairs import fixed, refusal, save_fsdp_shards


@pytest.fixture
def shards(adapter):
    return save_fsdp_shards(adapter, **{"base_model.model.model.norm.weight": torch.ones(64)})


def test_a_truncated_file_is_rebuilt_from_the_folder_s_own_shards(adapter, shards, tmp_path):
    want = adapter.tensors
    os.truncate(adapter.path / WEIGHTS, 100)
    torch.testing.assert_close(fixed(adapter.path, tmp_path / "out")[0].tensors, want, rtol=0, atol=0)


def test_shards_from_another_step(adapter, shards, tmp_path):
    adapter.store({name: tensor + 1e-7 for name, tensor in adapter.tensors.items()}).put({Q_B: torch.empty(0)})
    assert "from another step" in refusal(adapter.path, tmp_path / "out")


def test_a_missing_or_short_file_is_named(adapter, shards, tmp_path):
    adapter.store({})
    os.truncate(shards / "__0_0.distcp", 5000)
    assert "__0_0.distcp is truncated" in refusal(adapter.path, tmp_path / "out")
    (shards / "__0_0.distcp").unlink()
    assert "__0_0.distcp is missing" in refusal(adapter.path, tmp_path / "out")


def test_nothing_that_the_metadata_names_is_run(adapter, shards, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (shards / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    assert "would run posix.mkdir" in refusal(adapter.store({}).path, tmp_path / "out")
    assert not (tmp_path / "made").exists()


def test_zero_2_with_tensor_parallelism_holds_only_parts(adapter, tmp_path):
    tensors = {name.replace(".weight", ".default.weight"): tensor for name, tensor in adapter.tensors.items()}
    state = {"module": tensors, "param_shapes": [{name: t.shape for name, t in tensors.items()}], "mp_world_size": 2}
    (shards := adapter.store({}).path / "global_step4").mkdir()
    torch.save(state, shards / "mp_rank_00_model_states.pt")
    assert "model parallelism" in refusal(adapter.path, tmp_path / "out")
