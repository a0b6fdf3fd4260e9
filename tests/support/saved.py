"""Checks on what a training run wrote."""

import json
import re

import torch
from safetensors.torch import load_file

from servable_lora import verify


def manifest(folder):
    return json.loads((folder / "servable_manifest.json").read_text())


def as_saved(live, adapter="default"):
    """An adapter's live parameters, under the names that they have in its file."""
    return {
        re.sub(rf"(\.modules_to_save)?\.{adapter}(?=\.|$)", "", name): tensor.detach().clone()
        for name, tensor in dict(live).items()
        if f".{adapter}." in f"{name}."
    }


def assert_bit_equal(got, want):
    assert want
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].dtype == want[name].dtype, name
        assert got[name].shape == want[name].shape, name
        assert torch.equal(got[name].view(torch.uint8), want[name].view(torch.uint8)), name


def assert_holds(folder, want):
    assert_bit_equal(load_file(folder / "adapter_model.safetensors"), want)


def assert_servable(folder, want):
    """The folder holds exactly these tensors, and both its manifest and a fresh verification call it servable."""
    assert_holds(folder, want)
    assert manifest(folder)["verdict"] == "servable"
    assert verify(folder).adapters[-1].verdict == "servable"
