"""What a release offered must stay. Additions are allowed.

Each folder in `released/` was written by the code of that commit or version: `contract.json` by
`tests/support/contract.py`, and the manifests by real runs of the callback and of `fix --merge`. Only what CHANGELOG.md
lists as removed has been taken out.
"""

import json
import shutil
from pathlib import Path

import jsonschema
import msgspec
import pytest
import torch
from click.testing import CliRunner

from servable_lora import verify
from servable_lora.artifacts.manifest import json_schema, read_manifest
from servable_lora.cli import app
from tests.support.adapters import Q_B
from tests.support.contract import contract

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(params=sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def promised(request):
    return json.loads((request.param / "contract.json").read_text())


def missing(now, released, path=""):
    """The places at which `now` lacks something that `released` has, or has another value."""
    if isinstance(released, dict) and isinstance(now, dict):
        gone = [f"{path}/{key}" for key in released if key not in now]
        return gone + [p for key in released if key in now for p in missing(now[key], released[key], f"{path}/{key}")]
    if isinstance(released, list) and isinstance(now, list) and len(now) == len(released):
        return [p for both in zip(now, released, strict=True) for p in missing(*both, f"{path}[]")]
    return [] if now == released else [path]


def test_the_comparison_notices_removals_and_changes_and_allows_additions():
    released = {"a": [{"b": 1}], "c": 2}
    assert missing({"a": [{"b": 1, "new": 0}], "c": 2, "new": 0}, released) == []
    assert missing({"a": [{"b": 3}]}, released) == ["/c", "/a[]/b"]


def test_nothing_released_has_gone_or_changed(promised):
    assert missing(contract(), promised) == []


def test_a_new_argument_or_flag_is_optional(promised):
    now = contract()
    for name, released in promised["signatures"].items():
        assert all(
            each["default"] != "required" for key, each in now["signatures"][name].items() if key not in released
        )
    for name, released in promised["commands"].items():
        assert not any(each["required"] for flag, each in now["commands"][name].items() if flag not in released)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("verify sound", 0),
        ("verify warned", 0),
        ("verify warned --strict", 1),
        ("verify broken", 1),
        ("verify nowhere", 2),
        ("verify unchecked", 3),
        ("verify unchecked broken", 1),
        ("fix sound --out out", 0),
        ("fix broken --out out", 1),
        ("fix sound --out broken", 2),
        ("fix unchecked --out out", 3),
        ("serve sound --print", 0),
        ("serve broken --print", 1),
        ("serve nowhere --print", 2),
        ("serve unchecked --print", 3),
        ("explain empty-tensor", 0),
        ("explain nowhere", 2),
        ("explain sound/adapter_config.json", 3),
        ("doctor", 1),
        ("doctor --vllm-python nowhere", 2),
        ("--version", 0),
    ],
)
def test_exit_statuses(adapter, tmp_path, monkeypatch, line, status):
    monkeypatch.chdir(tmp_path)
    adapter.copy(tmp_path / "sound")
    adapter.copy(tmp_path / "warned").put({Q_B: torch.zeros(64, 7)})
    adapter.copy(tmp_path / "broken").configure(lora_alpha=0)
    adapter.copy(tmp_path / "unchecked").configure(use_something_new=True)
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == status


def test_the_json_report_has_every_released_field(adapter, promised):
    report = verify(adapter.put({Q_B: torch.zeros(64, 7)}).path).to_dict()
    (row,) = report["adapters"]
    (fields,) = promised["report"]["adapters"]
    assert report["schema_version"] == 1
    assert report["verdict"] == "servable"
    assert row.keys() >= fields.keys()
    assert row["findings"][0].keys() >= fields["findings"][0].keys()
    assert row["serve"].keys() >= {"argv"}


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("*/manifest-*.json")), ids=lambda path: str(path.relative_to(RELEASED))
)
def test_a_released_manifest_opens_whole(path, tmp_path):
    released = json.loads(path.read_text())
    shutil.copy(path, tmp_path / "servable_manifest.json")
    assert missing(json.loads(msgspec.json.encode(read_manifest(tmp_path))), released) == []
    jsonschema.validate(released, json_schema())
