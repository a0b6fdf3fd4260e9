"""Seeded damage to every file that is parsed here. `FUZZ_ROUNDS` makes it longer."""

import contextlib
import json
import os
import random
import shutil

import pytest

from servable_lora import UsageError, fix, verify
from servable_lora.smoke.signatures import diagnose
from tests.support.adapters import WEIGHTS, save_adapter

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "25"))
ODD = [None, True, 0, -1, 2**70, 1e308, "", "\0", "\ud800", "../x", "(", [], [None], [[]], {}, {"": None}, {"a": -1}]


def with_odd_value(draw, value):
    if isinstance(value, dict) and value and draw.random() < 0.9:
        key = draw.choice(sorted(value))
        return value | {key: with_odd_value(draw, value[key])}
    return draw.choice(ODD)


def damaged(draw, name, content):
    if name.endswith(".json") and draw.random() < 0.9:
        return json.dumps(with_odd_value(draw, json.loads(content))).encode()
    changed = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        changed[draw.randrange(min(len(changed), 700))] = draw.choice([*b'0129.-{["e', draw.randrange(256)])
    return bytes(changed)


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"adapter/{name}"
            for name in ("adapter_config.json", WEIGHTS, "adapter_model.bin", "servable_manifest.json")
        ),
        *("adapter/tokenizer_config.json", "base/config.json", "base/model.safetensors"),
    ],
)
def test_a_damaged_file_gives_a_verdict(base, tmp_path, name):
    base = shutil.copytree(base, tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], layers_to_transform=0)
    shutil.copy(base / "tokenizer_config.json", adapter.path)
    if name.endswith(".bin"):
        adapter.pickle()
    if name.endswith("manifest.json"):
        fix(adapter.path.rename(tmp_path / "source"), out=adapter.path)
    draw, content = random.Random(name), (tmp_path / name).read_bytes()
    verdicts = set()
    for number in range(ROUNDS):
        (tmp_path / name).write_bytes(damaged(draw, name, content))
        for report in (verify(adapter.path), fix(adapter.path, out=tmp_path / "out", merge=number % 5 == 0)):
            verdicts.add(json.loads(json.dumps(report.to_dict()))["adapters"][0]["verdict"])
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
    assert verdicts <= {"servable", "unservable", "inconclusive"}
    assert verdicts != {"servable"} or "tokenizer" in name or name == "base/config.json"


def test_any_flags_give_a_verdict_or_a_usage_error(adapter):
    draw = random.Random(0)
    words = [
        "--enable-lora",
        "-tp",
        "--max-lora-rank",
        "--lora-target-modules",
        "--",
        "-",
        "=",
        "0",
        "8",
        "'",
        "--a.b=c",
    ]
    for _ in range(ROUNDS):
        with contextlib.suppress(UsageError):
            flags = " ".join(draw.choices(words, k=draw.randint(0, 4)))
            assert (adapter.outcome(vllm_args=flags)[0] == "servable") <= ("--enable-lora" in flags)


def test_noise_is_no_signature():
    assert not diagnose(random.Random(0).randbytes(10_000 * ROUNDS))
