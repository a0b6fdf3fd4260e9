"""Seeded damage to every file that is parsed here. `make fuzz` runs it for longer, with caps on memory and time."""

import contextlib
import json
import random
import re
import shlex
import shutil

import pytest
import torch
import torch.distributed.checkpoint
import yaml
from click.testing import CliRunner

from servable_lora import UsageError, fix, verify
from servable_lora.artifacts.deployment_history import HISTORY_FILE, HistoryEntry, WayBack, write_entry
from servable_lora.cli import app
from servable_lora.engines.diagnosis import diagnose
from servable_lora.engines.sglang import records as sglang_records
from servable_lora.engines.vllm import records as vllm_records
from servable_lora.engines.vllm.known_errors import KNOWN_ERRORS
from servable_lora.workflows import pruning
from tests.support.adapters import WEIGHTS, Folder, save_adapter
from tests.support.fuzzing import ODD, ROUNDS, with_odd_value
from tests.support.repairs import dense_updates

ZERO = "zero/zero_pp_rank_0_mp_rank_00_{}_states.pt"


def damaged(draw, name, content, reach=700):
    if name.endswith(".json") and draw.random() < 0.9:
        return json.dumps(with_odd_value(draw, json.loads(content))).encode()
    changed = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        changed[draw.randrange(min(len(changed), reach))] = draw.choice([*b'0129.-{["e', draw.randrange(256)])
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
    draw = random.Random(name)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    assert adapter.report().findings

    for number in range(ROUNDS):
        (tmp_path / name).write_bytes(damaged(draw, name, content))
        engines = {"vllm": "0.35", "sglang": "1.0.1"} if number % 2 else {}
        json.dumps(verify(adapter.path, **engines).to_dict())

        merge = number % 5 == 0
        report = fix(adapter.path, out=tmp_path / "out", merge=merge)
        json.dumps(report.to_dict())
        assert (tmp_path / "out").exists() == (report.verdict != "unservable")
        if report.verdict == "servable" and not merge:
            torch.testing.assert_close(dense_updates(Folder(tmp_path / "out")), dense_updates(adapter), rtol=0, atol=0)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)


def merges(report):
    return any("--merge" in (finding.fix or ()) for finding in report.findings)


def test_any_names_give_a_verdict_and_a_repair_keeps_every_value(adapter, tmp_path):
    draw = random.Random(0)
    sound = {name: tensor for name, tensor in adapter.tensors.items() if "q_proj" in name}
    parts = ["", "0", "9" * 30, "model", "base_model", "experts", "base_layer", "lora_A", "weight", "module", "\n", "*"]
    for _ in range(ROUNDS):
        at = draw.randrange(9)
        cut = draw.randrange(3)
        added = draw.choices(parts, k=draw.randrange(3))
        chosen = draw.sample(sorted(sound), draw.choice([1, len(sound)]))
        names = {old: ".".join([*old.split(".")[:at], *added, *old.split(".")[at + cut :]]) for old in chosen}
        stored = adapter.store({names.get(name, name): tensor for name, tensor in sound.items()}).tensors
        found = adapter.report()
        verdict = fix(adapter.path, out=tmp_path / "out").verdict
        assert (found.verdict == "servable" or bool(found.findings[0].fix)) <= (verdict == "servable" or merges(found))
        if verdict == "servable":
            sums = [
                sorted(t.sum().item() for t in each.values()) for each in (Folder(tmp_path / "out").tensors, stored)
            ]
            assert sums[0] == sums[1]
        shutil.rmtree(tmp_path / "out", ignore_errors=True)


def save_shards(folder, tensors):
    """As FSDP, and as ZeRO-3 on one rank, would."""
    state = {name.replace(".weight", ".default.weight"): tensor for name, tensor in tensors.items()}
    torch.distributed.checkpoint.save({"model": state}, checkpoint_id=folder / "fsdp")
    shapes = {name: t.shape for name, t in state.items()}
    flat = torch.cat([t.flatten() for t in state.values()])
    (folder / "zero").mkdir()
    model = {"module": state, "param_shapes": [shapes], "dp_world_size": 1, "mp_world_size": 1}
    torch.save(model, folder / ZERO.format("model"))
    torch.save({"optimizer_state_dict": {"fp32_flat_groups": [flat]}}, folder / ZERO.format("optim"))


@pytest.mark.parametrize("name", ["fsdp/.metadata", "fsdp/__0_0.distcp", ZERO.format("model"), ZERO.format("optim")])
def test_a_damaged_shard_gives_a_verdict(adapter, tmp_path, name):
    save_shards(tmp_path, {key: tensor for key, tensor in adapter.tensors.items() if "0.self_attn.q_proj" in key})
    adapter.configure(target_modules=["0.self_attn.q_proj"])
    draw = random.Random(name)
    path = tmp_path / name
    verdicts = []
    content = path.read_bytes()
    for number in range(ROUNDS):
        path.write_bytes(damaged(draw, name, content, reach=2000) if number else content)
        verdicts.append(fix(adapter.store({}).path, shards=path.parent, out=tmp_path / "out").verdict)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
    assert verdicts[0] == "servable"
    assert "unservable" in verdicts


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
        "--disable-lora",
        "--max",
        "--revision",
    ]
    verdicts = set()
    for _ in range(4 * ROUNDS):
        with contextlib.suppress(UsageError):
            flags = " ".join(draw.choices(words, k=draw.randint(0, 4)))
            verdicts.add(verdict := adapter.outcome(vllm_args=flags)[0])
            assert (verdict == "servable") <= ("--enable-lora" in flags)
    assert verdicts >= {"servable", "unservable"}


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_any_value_of_a_real_flag_gives_a_verdict_or_a_usage_error(adapter, tmp_path, engine, in_a_file):
    records = {"vllm": vllm_records, "sglang": sglang_records}[engine]
    known = sorted(records.flags(records.KNOWN_VERSIONS[-1]))
    draw = random.Random(engine)
    verdicts = set()
    read = [flag for flag in known if re.search("lora|overrid|templ|token|dtype|size$|port$|length|name$|rev", flag)]
    objects = [{key: odd} for odd in ODD for key in ("eos_token_id", "rope_parameters", "name", "text_config")]
    for _ in range(8 * ROUNDS):
        entries = {
            draw.choice(draw.choice([known, read, read])): draw.choice(
                draw.choice([ODD, objects, [8, "²", "all", "a=b"]])
            )
            for _ in range(2)
        }
        words = [word for flag, v in entries.items() for word in (flag, v if isinstance(v, str) else json.dumps(v))]
        if in_a_file:
            content = yaml.safe_dump({flag[2:]: value for flag, value in entries.items()}).encode()
            (tmp_path / "server.yaml").write_bytes(damaged(draw, "", content) if draw.random() < 0.3 else content)
            words = ["--config", str(tmp_path / "server.yaml")]
        with contextlib.suppress(UsageError):
            report = verify(adapter.path, **{f"{engine}_args": shlex.join(["--enable-lora", *words])})
            verdicts.add(json.loads(json.dumps(report.to_dict()))["verdict"])
    assert verdicts >= {"servable", "unservable"}


def test_noise_is_no_signature():
    assert diagnose(KNOWN_ERRORS, random.Random(0).randbytes(10_000 * ROUNDS)) == ([], [])


def test_a_signature_is_found_in_any_noise_and_any_pieces():
    draw = random.Random(0)
    for signature in draw.choices([each for each in KNOWN_ERRORS if not each.symptom], k=ROUNDS):
        log = draw.randbytes(draw.randrange(9000)) + b"\n " + signature.texts[0].encode() + draw.randbytes(300)
        size = draw.randint(50, 5000)
        pieces = (log[start : start + size] for start in range(0, len(log), size))
        found = diagnose(KNOWN_ERRORS, pieces)
        assert signature in found.causes + found.possible


def test_a_damaged_history_never_costs_a_copy_that_a_server_lists(adapter, tmp_path, monkeypatch):
    CliRunner().invoke(app, ["serve", str(adapter.path), "--for-deploy", "--print"])
    (copy,) = (tmp_path / "_deployed").iterdir()
    way_back = WayBack(str(copy), str(copy))
    write_entry(copy, HistoryEntry("run", previous={"http://a": way_back, "http://b": way_back}, servers=("http://a",)))
    content = (copy / HISTORY_FILE).read_bytes()

    monkeypatch.setenv("SERVABLE_LORA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pruning, "NEW_SECONDS", -1)
    monkeypatch.setattr(pruning, "_listed_paths", lambda url, timeout: {"pirate": str(copy)})
    draw = random.Random(0)
    for _ in range(4 * ROUNDS):
        (copy / HISTORY_FILE).write_bytes(damaged(draw, HISTORY_FILE, content))
        plan = pruning.prune([], ["http://127.0.0.1:1"], keep=3, everything_else=True, timeout=1, confirm=bool)
        assert plan.unneeded == []
