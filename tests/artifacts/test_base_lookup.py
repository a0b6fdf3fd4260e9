import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from servable_lora.artifacts.base_lookup import find_base
from servable_lora.errors import ReadError
from tests.support import tiny

UP_PROJ = "model.layers.1.mlp.up_proj"


def test_a_folder(base):
    found = find_base(str(base), None, None)
    assert found.id == str(base)
    assert found.architecture == "LlamaForCausalLM"
    assert found.dtype == "bfloat16"
    assert found.vocab_size == 259
    assert found.modules[UP_PROJ] == (221, 64)
    assert len(found.modules) == 16


def test_shards_give_the_same_modules_and_all_are_needed(base, tmp_path):
    tiny.load(base).save_pretrained(tmp_path, max_shard_size="100KB")
    assert find_base(str(tmp_path), None, None).modules == find_base(str(base), None, None).modules
    sorted(tmp_path.glob("model-*.safetensors"))[1].unlink()
    with pytest.raises(ReadError, match="does not hold a whole model"):
        find_base(str(tmp_path), None, None)


def test_a_tied_model_has_the_head_that_its_file_leaves_out(tmp_path):
    found = find_base(str(tiny.save_base(tmp_path, tie_word_embeddings=True)), None, None)
    assert found.tied_embeddings is True
    assert found.modules["lm_head"] == (259, 64)


def test_bitsandbytes_shows_only_the_number_of_values(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "packed")
    tensors = load_file(base / "model.safetensors")
    tensors[f"{UP_PROJ}.weight"] = torch.zeros(221 * 32, 1, dtype=torch.uint8)
    save_file(tensors | {f"{UP_PROJ}.weight.absmax": torch.ones(221)}, folder / "model.safetensors")
    assert find_base(str(folder), None, None).modules[UP_PROJ] == 221 * 64


def test_the_hub_cache_gives_the_commit(base, tmp_path, monkeypatch):
    commit = "ab" * 20
    repository = tmp_path / "models--acme--tiny"
    shutil.copytree(base, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    elsewhere = f"/another/machine/hub/models--acme--tiny/snapshots/{commit}"
    for name, revision in [("acme/tiny", None), ("acme/tiny", "unsloth"), (elsewhere, None)]:
        found = find_base(name, revision, None)
        assert found.id == "acme/tiny"
        assert found.revision == commit
        assert found.modules[UP_PROJ] == (221, 64)


def test_pickled_weights_give_the_same_modules(base, tmp_path):
    shutil.copy(base / "config.json", tmp_path)
    torch.save(load_file(base / "model.safetensors"), tmp_path / "pytorch_model.bin")
    assert find_base(str(tmp_path), None, None).modules == find_base(str(base), None, None).modules


@pytest.mark.slow
def test_the_hub_gives_shapes_without_the_weights(tmp_path):
    code = (
        "import msgspec; from servable_lora.artifacts.base_lookup import find_base;"
        "print(msgspec.json.encode(find_base('HuggingFaceTB/SmolLM2-135M-Instruct', None, None)).decode())"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path)}
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert found["modules"][UP_PROJ] == [1536, 576]
    assert found["vocab_size"] == 49152
    assert len(found["revision"]) == 40
    assert not list(tmp_path.rglob("*.safetensors"))
