"""The package's structure."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import servable_lora
from servable_lora.artifacts.evidence import RepairKind
from servable_lora.engines import registry, rule_book

ROOT = Path(servable_lora.__file__).parent
LAYERS = [
    "cli",
    "resolver",
    "training",
    "workflows",
    "smoke",
    "comparison",
    "repair",
    "engines",
    "rules",
    "artifacts",
    "formats",
    "storage",
    "text",
    "errors",
]
ENGINES = [engine.key for engine in registry.registered()]
REGISTRATIONS = {"engines/registry.py", "resolver.py"}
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


def dotted(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def test_there_is_no_import_cycle():
    """Imports inside functions and for type checking count too."""
    modules = {dotted(path) for path in MODULES}
    graph = graphlib.TopologicalSorter()
    for path in MODULES:
        imported = {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        graph.add(dotted(path), *imported)
    assert set(graph.static_order()) >= modules


def outside_of_engines():
    for path, tree in MODULES.items():
        if str(path) not in REGISTRATIONS and set(path.parts).isdisjoint(ENGINES):
            yield path, tree


def test_only_a_registration_imports_from_an_engine_s_package():
    packages = tuple(f"engines.{key}" for key in ENGINES)
    assert [path for path, _ in outside_of_engines() if any(name.startswith(packages) for name in imports(path))] == []


def mentions(tree):
    """Yield the texts, variables and attributes in a module, without its docstrings and arguments."""
    skipped = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr | ast.AnnAssign):
            skipped.add(node.value if isinstance(node, ast.Expr) else node.target)
        if isinstance(node, ast.keyword) and getattr(node.value, "id", None) == node.arg:  # passed on by its name
            skipped.add(node.value)
        if node in skipped:
            continue
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr


def test_no_code_outside_an_engine_s_package_names_it():
    """The released arguments and JSON fields have their names, and so has one of TRL's. Docstrings may say anything."""
    naming = set()
    for path, tree in outside_of_engines():
        for text in mentions(tree):
            if text != "use_vllm" and any(key in text.lower() for key in ENGINES):
                naming.add(str(path))
    assert naming == {"artifacts/manifest.py"}  # format 1 has fields that are named for the engines


def test_scripts_for_other_interpreters_import_nothing_from_the_package():
    scripts = [path for path in MODULES if "scripts" in path.parts]
    assert scripts
    assert [name for path in scripts for name in imports(path)] == []


def test_rule_names_are_text_only_among_the_rules():
    """Known errors and repairs have names of their own, some of which are also the name of a rule."""
    for path, tree in MODULES.items():
        if "rules" not in path.parts and path.name not in ("known_errors.py", "behaviour.py"):
            texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            assert texts & rule_book.reference().keys() <= {RepairKind.EXPERT_LAYOUT.value}, path


@pytest.mark.parametrize("other_engine", ENGINES)
def test_no_file_name_occurs_twice_but_in_the_packages_of_two_engines(other_engine):
    names = Counter(path.name for path in MODULES if other_engine not in path.parts)
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]
