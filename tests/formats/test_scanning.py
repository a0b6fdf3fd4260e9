import hashlib
import math

import pytest
import torch
from safetensors.torch import save_file

from servable_lora.errors import ReadError, UncheckedError
from servable_lora.formats import scanning, small_files, stored
from servable_lora.formats.headers import read_header

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.fixture(autouse=True, params=[1, 1000], ids=["all tensors of a block at once", "one by one"])
def small_chunks(monkeypatch, request):
    monkeypatch.setattr(scanning, "_MANY_PARTS", request.param)
    monkeypatch.setattr(stored, "CHUNK_VALUES", 16)
    monkeypatch.setattr(scanning, "BLOCK_BYTES", 37)


def saved(path, **tensors):
    save_file(tensors, path, metadata={"format": "pt"})
    return path


@pytest.mark.parametrize("dtype", FLOATS)
def test_max_abs_is_the_largest_magnitude(tmp_path, dtype):
    torch.manual_seed(0)
    tensors = {f"mixed{i}": torch.randn(7, 11).to(dtype) for i in range(8)}
    tensors |= {"negative": -torch.rand(40).to(dtype), "positive": torch.rand(40).to(dtype)}
    tensors |= {"zero": torch.zeros(3, dtype=dtype), "minus_zero": -torch.zeros(3, dtype=dtype)}
    found, _ = scanning.scan(saved(tmp_path / "w", **tensors))
    assert {name: t.max_abs for name, t in found.items()} == {name: t.abs().max().item() for name, t in tensors.items()}


def test_views_of_one_storage_and_other_types_in_one_block(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "BLOCK_BYTES", 1 << 20)
    whole = torch.randn(50)
    tensors = {f"view{start}": whole[start : start + 9] for start in range(0, 40, 3)}
    tensors |= {str(dtype): torch.randn(7).to(dtype) for dtype in FLOATS}
    torch.save(tensors, tmp_path / "w.bin")
    found, _ = scanning.scan(tmp_path / "w.bin")
    assert {name: t.max_abs for name, t in found.items()} == {name: t.abs().max().item() for name, t in tensors.items()}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("position", [0, 16, 49])
def test_one_bad_value_is_found_anywhere(tmp_path, dtype, value, position):
    tensor = torch.linspace(-3, 3, 50, dtype=dtype)
    tensor[position] = value
    assert not math.isfinite(scanning.scan(saved(tmp_path / "w", t=tensor))[0]["t"].max_abs)


@pytest.mark.parametrize("tensors", [{}, {"a": torch.ones(33), "b": torch.empty(0), "c": torch.arange(5)}])
def test_the_digest_is_the_whole_file_s(tmp_path, tensors):
    path = saved(tmp_path / "w", **tensors)
    want = scanning.Digest(path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())
    assert scanning.scan(path)[1] == scanning.digest(path) == want


def test_every_truncation_is_refused(tmp_path):
    content = saved(tmp_path / "w", t=torch.ones(4)).read_bytes()
    for broken in [*(content[:length] for length in range(len(content))), content + b"\0"]:
        (tmp_path / "w").write_bytes(broken)
        with pytest.raises(ReadError, match="truncated"):
            scanning.scan(tmp_path / "w")


def test_a_copy_may_be_cast_but_not_changed(tmp_path):
    torch.manual_seed(0)
    original = torch.randn(9, 8)
    nudged = original.clone()
    nudged[-1, -1] += 1e-4
    tensors = {"original": original, "same": original.clone(), "cast": original.bfloat16(), "nudged": nudged}
    found = read_header(saved(tmp_path / "w", **tensors, other=(original * 1.02).bfloat16()))
    copies = {name for name, entry in found.items() if stored.is_copy(entry, found["original"])}
    assert copies == {"original", "same", "cast"}


def test_progress_ends_at_the_file_s_size(tmp_path):
    path = saved(tmp_path / "w", t=torch.ones(64))
    told = []
    scanning.scan(path, lambda *both: told.append(both))
    assert told == sorted(told)
    assert told[-1] == (path.stat().st_size,) * 2


def test_too_many_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(small_files, "MAX_TENSORS", 2)
    with pytest.raises(UncheckedError, match="more than 2 tensors"):
        read_header(saved(tmp_path / "w", a=torch.ones(1), b=torch.ones(1), c=torch.ones(1)))


def test_a_header_that_claims_to_be_huge(tmp_path):
    (tmp_path / "w").write_bytes((1 << 60).to_bytes(8, "little") + b"{}")
    with pytest.raises(ReadError, match="not a safetensors file"):
        read_header(tmp_path / "w")
