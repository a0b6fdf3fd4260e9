import collections
import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch

from servable_lora.errors import ReadError, UncheckedError
from servable_lora.formats import pickles, scanning, stored
from servable_lora.formats.headers import read_header


def saved(folder, content, **options):
    torch.save(content, folder / "w.bin", **options)
    return folder / "w.bin"


def with_index(path, index):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("w/data.pkl", index)
    return path


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_tensors_and_views_are_read_as_torch_reads_them(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(scanning, "BLOCK_BYTES", 50)
    torch.manual_seed(0)
    flat = torch.randn(120).to(dtype)
    matrix = flat.view(10, 12)
    tensors = collections.OrderedDict(
        whole=matrix, part=flat[7:31].view(4, 6), turned=matrix.T, gaps=matrix[1::2, 2:5], scalar=flat[3]
    )
    tensors["parameter"] = torch.nn.Parameter(flat[:5].clone())
    tensors._metadata = {"": {"version": 1}}
    path = saved(tmp_path, tensors)
    found, digest = scanning.scan(path)
    assert digest == scanning.digest(path)
    for name, entry in read_header(path).items():
        values = stored.as_values(b"".join(stored.chunks(entry)), entry.dtype)
        assert values.tolist() == tensors[name].flatten().tolist()
        assert found[name].shape == tensors[name].shape
        assert found[name].max_abs == tensors[name].abs().max().item()
    assert found.keys() == tensors.keys()


def test_nothing_that_the_file_names_is_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ReadError, match=r"would run posix\.mkdir"):
        read_header(saved(tmp_path, {"a": MakesFolder()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("content", [[torch.ones(1)], {"a": 1}, {"a": {"b": torch.ones(1)}}, {3: torch.ones(1)}])
def test_only_a_dictionary_of_tensors_will_do(tmp_path, content):
    with pytest.raises(ReadError, match="dictionary of tensors"):
        read_header(saved(tmp_path, content))


def test_what_torch_reads_and_we_do_not_is_unchecked(tmp_path):
    with pytest.raises(UncheckedError, match=r"before 1\.6"):
        read_header(saved(tmp_path, {"a": torch.ones(1)}, _use_new_zipfile_serialization=False))
    with pytest.raises(UncheckedError, match="more than plain tensors"):
        read_header(saved(tmp_path, {"a": torch.ones(1).to(torch.float8_e4m3fn)}))


def test_a_truncated_file(tmp_path):
    content = saved(tmp_path, {"a": torch.ones(64)}).read_bytes()
    for length in range(0, len(content), 37):
        (tmp_path / "w.bin").write_bytes(content[:length])
        with pytest.raises(ReadError, match="truncated"):
            read_header(tmp_path / "w.bin")


def test_the_public_unpickler_would_not_do():
    """The reason for subclassing `pickle._Unpickler`: the C class allocates memory by an index that the file gives."""
    hostile = pickle.EMPTY_DICT + pickle.LONG_BINPUT + (2**23).to_bytes(4, "little") + pickle.STOP
    peaks = []
    for reader in (pickle.Unpickler(io.BytesIO(hostile)), pickles.Unpickler(hostile, Path(__file__), None, {}, 0)):
        tracemalloc.start()
        assert reader.load() == {}
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] > 10**8
    assert peaks[1] < 10**5


@pytest.mark.slow
@pytest.mark.parametrize(
    "index",
    [
        pickle.EMPTY_DICT * 30_000_000,
        b"ctorch\nSize\nq\0](" + b"K\0" * 10**6 + b"e\x85q\1" + b"h\0h\1R" * 1000,
        b"ctorch\nAny\nq\0(" + b"N" * 10**6 + b"tq\1" + b"h\0h\1R" * 1000,
    ],
    ids=["dictionaries", "copies of a list", "copies of arguments"],
)
def test_a_pickle_cannot_take_much_memory(tmp_path, index):
    code = (
        "import resource, sys, pathlib; resource.setrlimit(resource.RLIMIT_DATA, (600 << 20,) * 2);"
        "from servable_lora.formats import checkpoint_pickles as c, pickles;"
        "pickles.read_archive(pathlib.Path(sys.argv[1]), c.CheckpointUnpickler)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, with_index(tmp_path / "w.bin", index)], capture_output=True, text=True
    )
    assert "servable_lora.errors" in done.stderr.splitlines()[-1]
    assert "MemoryError" not in done.stderr


def test_a_small_file_cannot_ask_for_endless_work(tmp_path):
    doubling = pickle.EMPTY_TUPLE + (pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2) * 200
    with pytest.raises(ReadError, match="not a name"):
        read_header(with_index(tmp_path / "w.bin", pickle.EMPTY_DICT + doubling + pickle.NONE + pickle.SETITEM))
    with pytest.raises(ReadError, match="larger than its storage"):
        read_header(saved(tmp_path, {"a": torch.ones(1).expand(10**6, 10**6)}))
