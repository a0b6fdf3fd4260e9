import math

import pytest
import torch

from tests.support.adapters import Q_A, Q_B


@pytest.mark.parametrize(
    ("changes", "rule", "named"),
    [
        ({Q_B: torch.empty(0)}, "empty-tensor", [Q_B]),
        ({Q_A: torch.empty(0, 64), Q_B: torch.empty(64, 0)}, "empty-tensor", [Q_A, Q_B]),
        ({Q_A: torch.ones(7 * 64)}, "flat-tensor", [Q_A]),
        ({Q_A: None}, "unpaired-tensor", [Q_B]),
        ({Q_B: None}, "unpaired-tensor", [Q_A]),
        ({Q_B: torch.full((64, 7), math.nan)}, "non-finite", [Q_B]),
        ({Q_A: torch.full((7, 64), -math.inf)}, "non-finite", [Q_A]),
        ({Q_B: torch.ones(64, 6)}, "rank-mismatch", [Q_A, Q_B]),
        ({"base_model.model.lm_head.weight": torch.ones(259, 64)}, "extra-tensor", ["base_model.model.lm_head.weight"]),
    ],
)
def test_one_bad_tensor_gives_one_finding_that_names_it(adapter, changes, rule, named):
    assert adapter.put(changes).outcome() == ("unservable", rule)
    assert sorted(adapter.report().findings[0].tensors) == named


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_fine(adapter, dtype):
    assert adapter.store({name: t.to(dtype) for name, t in adapter.tensors.items()}).outcome() == ("servable",)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_8_bit_floats_are_served_and_their_values_are_checked(adapter, dtype):
    adapter.store({name: tensor.to(dtype) for name, tensor in adapter.tensors.items()})
    assert adapter.outcome() == ("servable", "float8-tensor")
    assert adapter.put({Q_A: torch.full((7, 64), -torch.nan).to(dtype)}).outcome()[:2] == ("unservable", "non-finite")
    assert "zero-tensor" in adapter.put({Q_A: torch.zeros(7, 64).to(dtype)}).outcome()


@pytest.mark.parametrize(
    ("tensor", "outcome"),
    [
        (torch.ones(7, 64, dtype=torch.int8), ("unservable", "integer-tensor")),
        (torch.ones(7, 64, 1, 1), ("unservable", "extra-dimension")),
        (torch.ones(7, 64, dtype=torch.complex64), ("inconclusive", "unusual-tensor")),
    ],
)
def test_what_is_no_matrix_of_floats(adapter, tensor, outcome):
    assert adapter.put({Q_A: tensor}).outcome() == outcome


def test_the_adapter_s_name_in_the_keys(adapter):
    assert adapter.rename(".weight", ".default.weight").outcome() == ("unservable", "extra-tensor")


def test_no_lora_tensors(adapter):
    copy = {"base_model.model.lm_head.base_layer.weight": torch.ones(259, 64)}
    assert "no-lora-tensors" in adapter.store(copy).outcome()


@pytest.mark.parametrize("fields", [{"r": 8}, {"r": 4}, {"rank_pattern": {"q_proj": 2}}])
def test_a_config_with_other_ranks(adapter, fields):
    assert adapter.configure(**fields).outcome() == ("unservable", "rank-mismatch")


@pytest.mark.parametrize("factor", ["lora_A", "lora_B"])
def test_zero_update(adapter, factor):
    adapter.put({name: tensor * 0 for name, tensor in adapter.tensors.items() if factor in name})
    assert adapter.outcome() == ("unservable", "zero-update")


def test_zero_alpha(adapter):
    assert adapter.configure(lora_alpha=0).outcome() == ("unservable", "zero-update")


def test_some_zero_tensors_only_warn(adapter):
    assert adapter.put({Q_B: torch.zeros(64, 7)}).outcome() == ("servable", "zero-tensor")
