"""The verdicts, held against the log-probabilities of a real vLLM engine. `make sweep` covers every architecture."""

import contextlib
import urllib.error

import pytest

from tests.differential import specimens
from tests.support import vllm, zoo

pytestmark = pytest.mark.slow

ON_THE_TRANSFORMERS_BACKEND = ["phi", "olmo2", "smollm3", "smolvlm"]  # whose embeddings 0.32's record leaves open
SWEPT = [pytest.param(name, marks=pytest.mark.sweep) for name in [*zoo.TEXT, *zoo.MULTIMODAL] if name != "llama"]


def reproduces(engine, specimen):
    try:
        return engine.error(engine.load(specimen.adapter.path), specimen.log_probabilities) < 5e-3
    except urllib.error.HTTPError:
        return False


@pytest.mark.parametrize("architecture", ["llama", *SWEPT])
def test_servable_means_that_vllm_reproduces_the_model(architecture, request, tmp_path):
    flags = ["--enable-lora", *(["--language-model-only"] if architecture in zoo.MULTIMODAL else [])]
    with contextlib.ExitStack() as stack:
        if architecture == "llama":
            base, engine = request.getfixturevalue("base"), request.getfixturevalue("engine")
        else:
            base = zoo.save(architecture, tmp_path / "base")
            engine = stack.enter_context(vllm.engine(["vllm", "serve", str(base), *flags], tmp_path))
        ours, theirs = {}, {}
        for specimen in specimens.make(base, tmp_path, specimens.kinds_for(architecture, engine=True)):
            ours[specimen.name] = specimen.adapter.report(vllm=vllm.VERSION, vllm_args=" ".join(flags)).verdict
            theirs[specimen.name] = "servable" if reproduces(engine, specimen) else "unservable"
    open_questions = {name for name, verdict in ours.items() if verdict == "inconclusive"}
    assert open_questions <= ({"embedding", "head"} if architecture in ON_THE_TRANSFORMERS_BACKEND else set())
    assert ours == theirs | dict.fromkeys(open_questions, "inconclusive")
    assert (theirs["one layer"], theirs["compiled"]) == ("servable", "unservable")
