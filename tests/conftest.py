import gc
import os

gc.set_threshold(100_000)  # importing the libraries makes many objects, and no garbage
os.environ.setdefault("TEST_GPU", os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])
os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")  # read as the libraries load
os.environ.update(AWS_EC2_METADATA_DISABLED="true", MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")
os.environ["SERVABLE_LORA_CACHE"] = f"{os.path.dirname(__file__)}/../.venvs/cache"  # noqa: PTH120 - without the user's records

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support import adapters, s3, servers, sglang, tiny, vllm

torch.set_num_threads(1)  # the models are too small to gain from more


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "training" in item.path.parts[-3:] or item.path.name in ("test_merge.py", "test_fuzz.py"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def even_base(tmp_path_factory):
    """One that tensor parallelism can split in two."""
    return tiny.save_base(tmp_path_factory.mktemp("even-base"), intermediate_size=224)


@pytest.fixture
def even_adapter(even_base, tmp_path):
    return adapters.save_adapter(even_base, tmp_path / "adapter")


@pytest.fixture(scope="session")
def sound_adapter(base, tmp_path_factory):
    return adapters.save_adapter(base, tmp_path_factory.mktemp("sound"))


@pytest.fixture
def adapter(sound_adapter, tmp_path):
    """A sound adapter that the test may damage."""
    return sound_adapter.copy(tmp_path / "adapter")


@pytest.fixture(scope="session")
def engine(base, tmp_path_factory):
    """One real vLLM on the tiny base, into which tests load their adapters."""
    with vllm.engine(["vllm", "serve", str(base), "--enable-lora"], tmp_path_factory.mktemp("engine")) as running:
        yield running


@pytest.fixture(scope="session")
def sglang_servers(tmp_path_factory):
    """Starts real SGLang servers. SGLANG_PYTHON and SGLANG_VERSION name another release."""
    with sglang.launcher(tmp_path_factory.mktemp("sglang"), os.environ.get("SGLANG_PYTHON")) as serve:
        yield serve


@pytest.fixture
def relay(engine):
    with servers.relaying(engine) as running:
        yield running


@pytest.fixture
def empty_engine(engine):
    engine.unload_all()
    yield engine
    engine.unload_all()


@pytest.fixture(scope="session")
def storage(tmp_path_factory):
    """A real S3 server."""
    with s3.server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def bucket(storage, tmp_path, monkeypatch):
    """The URL of a new folder in a bucket, for which this process has credentials."""
    for name, value in (storage.variables | {"SERVABLE_LORA_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{tmp_path.name}"


def pytest_collection_finish():
    gc.freeze()  # every Trainer collects garbage, which would go through all objects of the imported libraries
