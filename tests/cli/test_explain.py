import pytest
from click.testing import CliRunner

from servable_lora.cli import app
from servable_lora.engines import rule_book
from servable_lora.engines.diagnosis import diagnose
from servable_lora.engines.vllm.known_errors import KNOWN_ERRORS

TRITON = """\
INFO Loading model weights took 14.2 GB
/usr/bin/ld: cannot find -lcuda: No such file or directory
collect2: error: ld returned 1 exit status
  File "triton/runtime/build.py", line 48, in _build
TypeError: CalledProcessError.__init__() missing 1 required positional argument: 'cmd'
"""
LOGS = {
    "in slice_lora_b\nIndexError: too many indices for tensor of dimension 1\nLoading lora x failed": "empty-tensor",
    "IndexError: tuple index out of range": "empty-tensor",
    'assert parts[0] == "base_model"\nAssertionError\nLoading lora x failed\nAsyncEngineDeadError': "missing-prefix",
    "ValueError: base_model.model.lm_head.weight is unsupported LoRA weight": "extra-tensor",
    "ValueError: a.q_proj.lora_A.default.weight is unsupported LoRA weight": "adapter-name-in-keys",
    "KeyError: 'base_model.model.model.layers.0.mlp.down_proj.lora_A.weight'": "adapter-as-model",
    TRITON: "libcuda",
    TRITON.splitlines()[-1]: "triton-build",
    "RuntimeError: CUDA error: no kernel image is available for execution on the device": "no-kernels",
    "RuntimeError: Loading lora /a/b failed\nvllm.engine.AsyncEngineDeadError: Task finished": "load-failed",
    "AssertionError: ": "partial-adapter",
    "StopIteration: ": "no-tensors",
}


def explain(what, log=None):
    result = CliRunner().invoke(app, ["explain", str(what)], input=log, catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.parametrize(("log", "name"), LOGS.items(), ids=list(LOGS.values()))
def test_the_root_cause_alone_is_named(log, name):
    assert [found.name for found in diagnose(KNOWN_ERRORS, log.encode())] == [name]


@pytest.mark.parametrize("signature", KNOWN_ERRORS, ids=lambda each: each.name)
def test_no_signature_hides_behind_another(signature):
    assert all(diagnose(KNOWN_ERRORS, text.encode())[0] == signature for text in signature.texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gbk"])
@pytest.mark.parametrize("mangle", [str, lambda t: t.replace("\n", ""), lambda t: t.replace(" ", "\x1b[0m\r\n")])
def test_any_encoding_and_any_line_breaks(tmp_path, encoding, mangle):
    (tmp_path / "log").write_bytes(mangle(f"加载模型\n{TRITON}").encode(encoding))
    code, out = explain(tmp_path / "log")
    assert code == 0
    assert "in the environment: libcuda" in out
    assert "TRITON_LIBCUDA_PATH" in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
@pytest.mark.parametrize("space", ["\u00a0", "&nbsp;"])
def test_a_log_that_was_pasted_from_a_web_page(tmp_path, encoding, space):
    (tmp_path / "log").write_bytes(TRITON.replace(" ", space).encode(encoding))
    assert "libcuda" in explain(tmp_path / "log")[1]
    assert "libcuda" in explain("cannot\u00a0find\u00a0-lcuda")[1]


def test_a_signature_across_two_reads():
    assert diagnose(KNOWN_ERRORS, [b"x" * 5000 + b"cannot fi", b"nd -lcuda"])[0].name == "libcuda"


def test_it_says_when_it_knows_no_cause():
    code, out = explain("-", "INFO all is well\n" * 50 + "AssertionError")
    assert code == 3
    assert out.startswith("No known cause")


def test_a_rule():
    assert " ".join(rule_book.reference()["empty-tensor"].explanation.split()) in explain("empty-tensor")[1]
    code, out = explain("empty-tensors")
    assert code == 2
    assert "Did you mean 'empty-tensor'?" in out


def test_a_common_error_is_not_laid_at_an_adapter_s_door_unless_the_log_speaks_of_one():
    assert explain("-", '  File "my_script.py", line 3\n' * 20 + "IndexError: tuple index out of range")[0] == 3
    assert "empty-tensor" in explain("IndexError: tuple index out of range")[1]
