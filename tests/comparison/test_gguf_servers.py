"""`compare` with a real llama.cpp server and a real Ollama."""

import pytest

from servable_lora import UsageError, compare
from tests.support import adapters, exports, gguf_servers
from tests.support.stages import assert_differs, assert_same, differing, row_of, stage

pytestmark = pytest.mark.slow

GO_TEMPLATE = 'TEMPLATE """{{ range .Messages }}<s>{{ .Role }}\n{{ .Content }}</s>{{ end }}<s>assistant\n"""'


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    return adapters.train_adapter(base, tmp_path_factory.mktemp("trained"))[0].path


@pytest.fixture(scope="module")
def files(base, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    merged = exports.merged(base, trained, folder / "merged")
    return {
        "merged": exports.as_gguf(merged, folder / "merged.gguf"),
        "base": exports.as_gguf(base, folder / "base.gguf"),
        "adapter": exports.as_gguf_adapter(base, trained, folder / "adapter.gguf"),
        "with a BOS": exports.as_gguf(merged, folder / "bos.gguf", change=lambda file: file.add_add_bos_token(True)),
    }


def test_llama_cpp_with_a_faithful_export(trained, files):
    with gguf_servers.llama_cpp(files["merged"]) as url:
        row = row_of(trained, url)
    assert_same(row, not_compared=["base"])
    assert row.engine == "llama.cpp"
    assert row.smoke.agreement.same_top_token > 0.9


def test_llama_cpp_with_the_adapter_apart(trained, files):
    with gguf_servers.llama_cpp(files["base"], "--lora", files["adapter"]) as url:
        assert_same(row_of(trained, url))
        assert_same(row_of(trained, url))  # asking for its base model has left the adapter switched on


def test_llama_cpp_with_a_lost_adapter(trained, files):
    with gguf_servers.llama_cpp(files["base"]) as url:
        row = row_of(trained, url)
    assert_differs(row, "adapter")
    assert row.kept < 0.02


def test_llama_cpp_with_wrong_flags(trained, files):
    flags = [
        "--chat-template",
        "chatml",
        "--repeat-penalty",
        "1.3",
        "--override-kv",
        "tokenizer.ggml.eos_token_id=int:0",
    ]
    with gguf_servers.llama_cpp(files["merged"], *flags) as url:
        row = row_of(trained, url)
    assert differing(row)[:2] == ["text", "sampling"]
    assert "<|im_start|>user" in stage(row, "text").detail
    assert "repetition_penalty 1.3" in stage(row, "sampling").detail
    assert row.kept == pytest.approx(1, abs=0.05)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with gguf_servers.ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def test_ollama_with_a_faithful_export(trained, files, ollama):
    row = row_of(trained, ollama.url, model=ollama.create("pirate", files["merged"], GO_TEMPLATE) + ":latest")
    assert_same(row, not_compared=["base"])
    assert row.engine == "ollama"


def test_ollama_with_a_wrong_template_and_temperature(trained, files, ollama):
    lines = [GO_TEMPLATE.replace("<s>assistant", "<s>model"), "PARAMETER temperature 1.5"]
    row = row_of(trained, ollama.url, model=ollama.create("wrong", files["merged"], *lines))
    assert_differs(row, "text", "sampling")
    assert "Modelfile" in row.findings[0].remedy
    assert row.kept == pytest.approx(1, abs=0.05)


def test_ollama_with_a_lost_adapter(trained, files, ollama):
    assert_differs(row_of(trained, ollama.url, model=ollama.create("lost", files["base"], GO_TEMPLATE)), "adapter")
    with pytest.raises(UsageError, match="no model 'absent'"):
        compare(trained, ollama.url, model="absent")


@pytest.mark.sweep
def test_ollama_with_the_adapter_apart(trained, files, ollama):
    name = ollama.create("apart", files["base"], f"ADAPTER {files['adapter']}", GO_TEMPLATE)
    assert_same(row_of(trained, ollama.url, model=name), not_compared=["base"])


def test_ollama_adds_a_second_bos(trained, files, ollama):
    row = row_of(trained, ollama.url, model=ollama.create("twice", files["with a BOS"], GO_TEMPLATE))
    assert differing(row)[0] == "tokens"
    assert "From token 2" in row.findings[0].message
