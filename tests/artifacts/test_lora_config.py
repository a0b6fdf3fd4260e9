import dataclasses
import json
import typing

import peft
import pytest

from servable_lora.artifacts import lora_config
from servable_lora.artifacts.lora_config import parse_config
from servable_lora.errors import ReadError
from servable_lora.formats.small_files import decode_object
from tests.support import tiny
from tests.support.adapters import save_adapter

MINIMAL = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}


def decode_config(raw):
    return parse_config(decode_object(raw, "adapter_config.json"))


def encoded(**fields):
    return json.dumps(MINIMAL | fields, indent=2).encode()


@pytest.mark.parametrize("use_rslora", [False, True])
def test_ranks_and_scales_are_peft_s(base, tmp_path, use_rslora):
    patterns = {
        "rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\..*": 5, "1.mlp.up_proj": 6, "^v_proj": 2},
        "alpha_pattern": {"0.self_attn.q_proj": 2.5},
    }
    model = tiny.lora_model(base, use_rslora=use_rslora, **patterns)
    config = decode_config(
        (save_adapter(base, tmp_path, use_rslora=use_rslora, **patterns).path / "adapter_config.json").read_bytes()
    )
    layers = {name: layer for name, layer in model.base_model.model.named_modules() if hasattr(layer, "lora_A")}
    assert {config.rank(name) for name in layers} == {3, 5, 7}
    for name, layer in layers.items():
        assert config.rank(name) == layer.r["default"]
        assert config.scale(name) == layer.scaling["default"]
    assert config.variants == ()


def test_what_vllm_accepts_is_read():
    config = decode_config(
        encoded(r=8.0, lora_alpha=16.0, peft_type="lora", rank_pattern=None, enable_lora=None).replace(b"\n", b"\r\n")
    )
    assert config.scale("q_proj") == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\x00", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b"\xef\xbb\xbf" + encoded(), "byte-order mark"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'{"lora_alpha": 1, "target_modules": null}', "missing required field `r`"),
        (encoded(r=0), r"\$\.r"),
        (encoded(r="8"), r"\$\.r"),
        (encoded(lora_alpha=float("nan")), "finite"),
        (encoded(rank_pattern={"(": 4}), "not a valid"),
        (encoded(peft_type="IA3"), "IA3"),
        (b'{"lora_parameters": {"rank": 8}, "iters": 500}', "MLX"),
        (b'{"config": {}, "model_name": "bert"}', "AdapterHub"),
        (b'{"base_model": "x"}', "another tool"),
        (b"<!DOCTYPE html><html>", "web page"),
        (encoded(extra=json.loads("[" * 70 + "]" * 70)), "nested more than 64"),
        (encoded(rank_pattern={"(a+)+b": 4}), "very long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_named(content, cause):
    with pytest.raises(ReadError, match=cause):
        decode_config(content)


def test_every_field_of_peft_s_config_has_a_class():
    classed = {*lora_config.LoraConfig.__struct_fields__, *lora_config.VARIANT_FIELDS, *lora_config.IRRELEVANT_FIELDS}
    assert sorted({field.name for field in dataclasses.fields(peft.LoraConfig)} - classed) == []


@pytest.mark.parametrize("value", [True, 0, 0.5, "sigmoid", ["q_proj"], None, False, "", [], {}], ids=repr)
def test_an_unknown_field_is_unchecked_unless_it_is_off(adapter, value):
    is_off = not value and type(value) is not int
    want = ("servable",) if is_off else ("inconclusive", "unknown-feature")
    assert adapter.configure(gated_update=value).outcome() == want


def test_every_initialization_of_peft_is_known():
    kinds = typing.get_args(typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1])
    assert {kind for kind in kinds if not lora_config.changes_base(kind)} <= {*lora_config.PLAIN_INITS, "loftq"}
