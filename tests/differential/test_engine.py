"""Verdicts and repairs, held against a real vLLM engine's log-probabilities. `make sweep` covers every architecture."""

import contextlib
import urllib.error

import pytest

from servable_lora import fix
from tests.differential import samples
from tests.support import vllm, zoo

pytestmark = pytest.mark.slow

ON_THE_TRANSFORMERS_BACKEND = ["phi", "olmo2", "smollm3", "smolvlm"]  # whose embeddings 0.32's record leaves open
SWEPT = [pytest.param(name, marks=pytest.mark.sweep) for name in [*zoo.TEXT, *zoo.MULTIMODAL] if name != "llama"]


def reproduces(engine, folder, sample):
    try:
        return engine.error(engine.load(folder), sample.log_probabilities) < samples.TOLERANCE
    except urllib.error.HTTPError:
        return False


@pytest.mark.parametrize("architecture", ["llama", *SWEPT])
def test_servable_means_that_vllm_reproduces_the_model(architecture, request, tmp_path):
    flags = samples.flags_for(architecture)
    with contextlib.ExitStack() as stack:
        if architecture == "llama":
            base = request.getfixturevalue("base")
            engine = request.getfixturevalue("engine")
        else:
            base = zoo.save(architecture, tmp_path / "base")
            engine = stack.enter_context(vllm.engine(["vllm", "serve", str(base), *flags], tmp_path))
        server = {"vllm": vllm.VERSION, "vllm_args": " ".join(flags)}
        ours = {}
        theirs = {}
        repairs = {}
        for sample in samples.make(base, tmp_path, samples.kinds_for(architecture, engine=True)):
            ours[sample.name] = sample.adapter.report(**server).verdict
            theirs[sample.name] = "servable" if reproduces(engine, sample.adapter.path, sample) else "unservable"
            (result,) = fix(sample.adapter.path, out=tmp_path / "fixed" / sample.name, **server).adapters
            if result.verdict == "servable":
                assert reproduces(engine, result.path, sample), (sample.name, result.repairs)
                repairs[sample.name] = {repair.name for repair in result.repairs}
    open_questions = {name for name, verdict in ours.items() if verdict == "inconclusive"}
    assert open_questions <= ({"embedding", "head"} if architecture in ON_THE_TRANSFORMERS_BACKEND else set())
    assert ours == theirs | dict.fromkeys(open_questions, "inconclusive")
    assert theirs["compiled"] == "unservable"
    assert (theirs["one layer"] == "servable") == (architecture != "gemma4_text")  # its k_proj also gives the values
    assert ("compiled" in repairs) == (theirs["plain"] == "servable")
    if architecture == "gemma3":
        assert "drop-zero" in repairs["idle tower"]
        assert "move-modules" in repairs["text names"]
