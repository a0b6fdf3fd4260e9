"""Base models in ModelScope's cache."""

import shutil
import subprocess

import pytest

from servable_lora.artifacts.base_lookup import has_same_name
from servable_lora.storage import modelscope
from tests.support import systems

LAYOUTS = ["hub/models/acme/tiny-1___5B", "models/acme/tiny-1___5B", "models/acme--tiny-1.5B/snapshots/master"]


@pytest.fixture(params=LAYOUTS)
def cached(request, base, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(base, tmp_path / "cache" / request.param)


@pytest.mark.parametrize("name", ["acme/tiny-1.5B", *(f"/home/other/.cache/modelscope/{each}" for each in LAYOUTS)])
def test_the_command_starts_on_the_folder_in_the_cache(adapter, cached, name):
    assert adapter.configure(base_model_name_or_path=name).report().serve.argv[2] == str(cached)


def test_a_commit_of_the_hub_is_not_taken_from_there(adapter, cached):
    adapter.configure(base_model_name_or_path="acme/tiny-1.5B", revision="ab" * 20)
    assert adapter.outcome() == ("inconclusive", "unknown-base")


def test_a_server_on_that_folder_runs_the_model_of_that_name(cached):
    assert has_same_name(str(cached), "acme/tiny-1.5B")
    assert not has_same_name(str(cached), "acme/tiny-15B")


@pytest.mark.slow
def test_modelscope_s_own_client_finds_the_same_folder(cached):
    code = "import modelscope; print(modelscope.snapshot_download('acme/tiny-1.5B', local_files_only=True))"
    printed = subprocess.check_output([systems.python_of("llamafactory"), "-c", code], text=True)
    assert printed.splitlines()[-1] == str(modelscope.cached("acme/tiny-1.5B"))
