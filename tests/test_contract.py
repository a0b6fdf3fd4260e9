"""What programs may rely on. Each of these may grow, and none may shrink."""

import ast
import inspect
import json
import shutil
from pathlib import Path

import msgspec
import pytest

import servable_lora
from servable_lora.cli import app
from servable_lora.manifest import read_manifest
from servable_lora.rules import RULES

RELEASED = Path(__file__).parent / "released"
LAYERS = [
    *("cli", "training", "api", "serving", "smoke", "repair", "reading", "pipeline", "base_weights", "discovery"),
    *("manifest", "report", "rules", "target", "model", "atomic", "text", "errors"),
]


def contract():
    callables = ("ServableLoRA", "Smoke", "verify", "fix")
    return {
        "names": servable_lora.__all__,
        "rules": list(RULES),
        **{name: list(inspect.signature(getattr(servable_lora, name)).parameters) for name in callables},
        **{
            f"servable-lora {name}": [flag for option in command.params for flag in option.opts if flag.startswith("-")]
            for name, command in app.commands.items()
        },
    }


def test_no_released_name_flag_or_rule_has_gone():
    now = contract()
    for part, names in json.loads((RELEASED / "contract.json").read_text()).items():
        assert set(names) <= set(now[part])


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.parametrize("path", sorted(RELEASED.glob("manifest-*.json")), ids=lambda path: path.stem)
def test_a_released_manifest_opens_whole(path, tmp_path):
    shutil.copy(path, tmp_path / "servable_manifest.json")
    assert holds(json.loads(msgspec.json.encode(read_manifest(tmp_path))), json.loads(path.read_text()))


def test_imports_point_down():
    root = Path(servable_lora.__file__).parent
    for path in (path for path in root.rglob("*.py") if path.parent != root or not path.name.startswith("__")):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "servable_lora":
                layers = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(LAYERS.index(layer) >= LAYERS.index(own) for layer in layers), (path, node.module)
                assert "scripts" not in path.parts
