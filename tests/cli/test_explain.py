import gzip

import pytest
from click.testing import CliRunner

from servable_lora.cli import app
from servable_lora.engines import rule_book
from servable_lora.engines.diagnosis import LOAD_REQUEST, diagnose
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
    assert [found.name for found in diagnose(KNOWN_ERRORS, log.encode(), step=LOAD_REQUEST).causes] == [name]


@pytest.mark.parametrize("signature", KNOWN_ERRORS, ids=lambda each: each.name)
def test_no_signature_hides_behind_another(signature):
    for text in signature.texts:
        log = " ".join([text, *signature.step[:1]])
        assert diagnose(KNOWN_ERRORS, log.encode()).causes[0] == signature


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
    assert diagnose(KNOWN_ERRORS, [b"x" * 5000 + b"cannot fi", b"nd -lcuda"]).causes[0].name == "libcuda"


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


SET_LORA = """\
  File "vllm/lora/model_manager.py", line 301, in activate_adapter
  File "vllm/lora/layers/column_parallel_linear.py", line 322, in set_lora
    index, 0, : lora_a_i.shape[0], : lora_a_i.shape[1]
IndexError: tuple index out of range
"""
KERNEL = """\
  File "vllm/lora/ops/triton_ops/lora_shrink_op.py", line 187, in _lora_shrink
    assert token_lora_mapping.size(0) == M
AssertionError
"""


@pytest.mark.parametrize(
    ("frame", "error", "cause"),
    [
        ('"vllm/v1/worker/lora_model_runner_mixin.py", in add_lora', SET_LORA, "in the adapter: empty-tensor"),
        ('"unsloth_zoo/vllm_lora_worker_manager.py", in add_adapter', SET_LORA, "in the trainer: adapter-in-memory"),
        ('"vllm/v1/worker/gpu_model_runner.py", in profile_run', SET_LORA, "in the server: dummy-adapter"),
        ('"vllm/v1/worker/gpu_model_runner.py", in profile_run', KERNEL, "in the server: encoder-as-text"),
        ('"vllm/model_loader/default_loader.py", in load_weights', "Error while deserializing header", "damaged-model"),
    ],
)
def test_the_step_decides_whose_fault_it_is(frame, error, cause):
    code, out = explain("-", f"  File {frame}\n{error}")
    assert code == 0
    assert out.count("cause, in the") == 1
    assert out.startswith("Root cause")
    assert cause in out


def test_without_the_step_the_causes_are_only_possible_ones():
    code, out = explain("-", SET_LORA)
    assert code == 0
    assert "Root cause" not in out
    assert "Possible cause, in the adapter: empty-tensor" in out
    assert "Possible cause, in the trainer: adapter-in-memory" in out
    assert "servable-lora verify" in out


@pytest.mark.parametrize(
    "text",
    ["No supported config format found in runs/a", "OSError: a does not appear to have a file named config.json."],
)
def test_an_adapter_as_the_model_in_each_engine_s_words(text):
    assert "in the command: no-model-config" in explain(text)[1]


@pytest.mark.parametrize("cut", [None, -20], ids=["whole", "cut off"])
def test_a_gzipped_log(tmp_path, cut):
    packed = gzip.compress((TRITON + "".join(f"INFO request {n}\n" for n in range(500))).encode())[:cut]
    (tmp_path / "log.1").write_bytes(packed)
    assert "libcuda" in explain(tmp_path / "log.1")[1]
    assert "libcuda" in explain("-", packed)[1]


@pytest.mark.parametrize(
    ("text", "status"),
    [("RuntimeError: something of its own", 3), ("ZeroDivisionError", 3), ("my logs/vllm.log", 2), ("vllm.log", 2)],
)
def test_unknown_error_text_is_not_a_wrong_call_and_a_missing_file_is(text, status):
    assert explain(text)[0] == status
