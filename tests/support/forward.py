"""Running `kernels.py` on the tiny models."""

import json

from tests.support import systems, tiny, wider_zoo, zoo

NAMES = [*zoo.NAMES, *zoo.WITH_SHARED_EXPERTS, *wider_zoo.NAMES]
MULTIMODAL = [*zoo.MULTIMODAL, *wider_zoo.MULTIMODAL]


def save(name, folder):
    return (wider_zoo if name in wider_zoo.NAMES else zoo).save(name, folder)


def job(name, base, adapters):
    options = {"enable_lora_embedding_modules": True, "language_model_only": name in MULTIMODAL}
    paths = [{"path": str(path)} for path in adapters]
    return {"model": str(base), "options": options, "tokens": tiny.PROBE, "adapters": paths}


def run(jobs, folder):
    """For each job, the base model's result and then each adapter's."""
    (folder / "request").write_text(json.dumps(jobs))
    script = systems.ROOT / "tests/support/kernels.py"
    process = systems.start(
        [systems.python_of("official"), script, folder / "request", folder / "reply"], folder / "log"
    )
    systems.finish(process, folder / "log")
    replies = json.loads((folder / "reply").read_text())
    failures = [f"{job['model']}: {reply}" for job, reply in zip(jobs, replies, strict=True) if isinstance(reply, str)]
    assert not failures, "\n".join(failures)
    return replies
