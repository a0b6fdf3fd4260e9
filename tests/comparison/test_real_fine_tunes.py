"""SmolLM2-135M, really trained, and exported as people do."""

from pathlib import Path

import pytest

from tests.support import exports, fine_tunes, gguf_servers, hub
from tests.support.stages import assert_differs, assert_same, row_of

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


@pytest.fixture(scope="module")
def base():
    return Path(hub.download(fine_tunes.MODEL))


def exported(base, folder, learning_rate):
    adapter = fine_tunes.train(base, folder / "adapter", learning_rate)
    merged = exports.merged(base, adapter, folder / "bfloat16")
    gguf = exports.as_gguf(merged, folder / "model.gguf", splitting="smollm")
    in_8_bits = exports.with_bitsandbytes(merged, folder / "8-bit", 8)
    return adapter, [merged, in_8_bits, exports.quantized_gguf(gguf, "Q8_0")]


def test_a_strong_fine_tune_passes_in_bfloat16_and_in_8_bits(base, tmp_path):
    adapter, files = exported(base, tmp_path, fine_tunes.STRONG)
    for export in files:
        assert_same(row_of(adapter, export))

    with gguf_servers.llama_cpp(files[-1], threads="2") as url:
        row = row_of(adapter, url, chats=fine_tunes.ROWS[:4])
    assert_same(row, not_compared=["base"])
    assert row.smoke.rounding is not None
    for answers in row.smoke.answers:
        assert answers.trained.startswith("Arr!")
        assert answers.served.startswith("Arr!")
        assert not answers.base.startswith("Arr!")


def test_a_weak_fine_tune_s_lossy_merge_does_not(base, tmp_path):
    adapter, files = exported(base, tmp_path, fine_tunes.WEAK)
    for export in files:
        assert_differs(row_of(adapter, export), "adapter")

    with gguf_servers.llama_cpp(tmp_path / "model.gguf", threads="2") as url:
        assert_differs(row_of(adapter, url), "adapter")
