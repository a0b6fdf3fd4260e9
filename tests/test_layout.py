"""The package's structure."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import servable_lora
from servable_lora.engines.choice import rules_by_name

ROOT = Path(servable_lora.__file__).parent
LAYERS = [
    *(
        "cli",
        "resolver",
        "training",
        "workflows",
        "smoke",
        "repair",
        "engines",
        "rules",
        "artifacts",
        "formats",
        "storage",
    ),
    *("text", "errors"),
]
MODULES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
    if path.parent != ROOT or not path.name.startswith("__")
}


def imports(path):
    """The dotted names that a module imports from this package, without the package's own name."""
    for node in ast.walk(MODULES[path]):
        assert not getattr(node, "level", 0), f"{path} has a relative import"
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (name.partition(".")[2] for name in names if name.startswith("servable_lora."))


def test_imports_point_down():
    for path in MODULES:
        own = LAYERS.index(path.parts[0].removesuffix(".py"))
        assert [name for name in imports(path) if LAYERS.index(name.partition(".")[0]) < own] == [], path


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_only_the_choice_of_engine_imports_from_an_engine_s_package(engine):
    importers = {path for path in MODULES if any(name.startswith(f"engines.{engine}") for name in imports(path))}
    assert {str(path) for path in importers if path.parts[:2] != ("engines", engine)} == {"engines/choice.py"}


def test_scripts_for_other_interpreters_import_nothing_from_the_package():
    scripts = [path for path in MODULES if "scripts" in path.parts]
    assert scripts
    assert [name for path in scripts for name in imports(path)] == []


def test_rule_names_are_text_only_among_the_rules():
    """Known errors and repairs have names of their own, some of which are also the name of a rule."""
    for path, tree in MODULES.items():
        if "rules" not in path.parts and path.name != "known_errors.py":
            texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            assert texts & rules_by_name().keys() <= (
                {"expert-layout"} if path == Path("repair/experts.py") else set()
            ), path


@pytest.mark.parametrize("other_engine", ["vllm", "sglang"])
def test_no_file_name_occurs_twice_but_in_the_packages_of_two_engines(other_engine):
    names = Counter(path.name for path in MODULES if other_engine not in path.parts)
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]
