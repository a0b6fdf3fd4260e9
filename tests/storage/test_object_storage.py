"""`verify`, `fix` and `export_dir` on a real S3 server."""

import json
import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner

from servable_lora import PreflightError, ServableLoRA, UsageError, fix, verify
from servable_lora.cli import app
from servable_lora.storage import aws, object_storage, temporary
from tests.support import s3, saved, tiny
from tests.support.adapters import Q_B, Folder, train_adapter
from tests.support.faults import full_disk

pytestmark = pytest.mark.slow

FILES = ["adapter_config.json", "adapter_model.safetensors", "servable_manifest.json"]


@pytest.fixture
def proxy(storage, bucket, monkeypatch):
    with s3.watched(storage) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        yield running


def train(base, output, url, *callbacks, **options):
    trainer = tiny.trainer(tiny.lora_model(base), output, [ServableLoRA(export_dir=url, **options), *callbacks])
    trainer.train()
    return trainer


def downloaded(row):
    return Folder(Path(row.serve.argv[-1].partition("=")[2]))


def test_a_run_exports_each_manifest_last_and_verify_reads_each_object_once(base, storage, bucket, proxy, tmp_path):
    train(base, tmp_path / "run", bucket).save_model()
    assert storage.keys(bucket) == ["latest", *(f"step-{step}/{file}" for step in (2, 4) for file in FILES)]
    written = [path.rpartition("/")[2] for method, path, _ in proxy.seen if method == "PUT" and "/step-2/" in path]
    assert written == [temporary.CLAIM, FILES[1], FILES[0], FILES[2]]

    proxy.seen.clear()
    rows = verify(bucket).adapters
    assert [(row.path, row.verdict) for row in rows] == [(f"{bucket}/step-{step}", "servable") for step in (2, 4)]
    assert set(Counter(path for _, path, _ in proxy.seen).values()) == {1}
    assert torch.equal(downloaded(rows[1]).tensors[Q_B], Folder(tmp_path / "run").tensors[Q_B])
    assert saved.manifest(downloaded(rows[1]).path)["probe"]
    proxy.seen.clear()
    assert [row.path for row in verify(f"{bucket}/latest/").adapters] == [f"{bucket}/step-4"]
    assert not any("/step-4/" in path for _, path, _ in proxy.seen)


def test_a_second_run_replaces_nothing_and_only_the_latest_is_fetched_to_serve(base, storage, bucket, proxy, tmp_path):
    train(base, tmp_path / "first", bucket)
    for strength in (8, 16):
        train_adapter(base, tmp_path / f"run-{strength}", strength, ServableLoRA(export_dir=bucket))
    assert {key.partition("/")[0] for key in storage.keys(bucket)} == {
        "latest",
        "step-1",
        "step-1.2",
        "step-2",
        "step-4",
    }
    proxy.seen.clear()
    said = CliRunner().invoke(app, ["serve", bucket, "--print"]).stdout
    assert Folder(Path(said.strip().rpartition("=")[2])).config["lora_alpha"] == 16
    assert [path for _, path, _ in proxy.seen if path.endswith("safetensors")] == [f"/{bucket[5:]}/step-1.2/{FILES[1]}"]


def test_half_an_upload_is_not_seen_and_a_changed_file_is(adapter, base, storage, bucket, tmp_path):
    train(base, tmp_path / "run", bucket)
    storage.put_folder(adapter.path, f"{bucket}/step-6")
    storage.client(bucket).put(f"step-6/{temporary.CLAIM}", b"")
    assert [row.verdict for row in verify(bucket).adapters] == ["servable"] * 2
    with pytest.raises(UsageError, match="upload has not finished"):
        verify(f"{bucket}/step-6")
    storage.client(bucket).put(f"step-4/{FILES[1]}", adapter.path / FILES[1])
    assert verify(bucket).adapters[1].findings[0].rule == "manifest-mismatch"


@pytest.mark.parametrize(
    ("variables", "url", "words"),
    [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, None, "no credentials were found"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, None, "credentials were refused"),
        ({}, "s3://absent/run", "there is no bucket absent"),
    ],
)
def test_a_bucket_that_cannot_be_used_stops_a_run_before_step_1(
    adapter, base, bucket, tmp_path, monkeypatch, variables, url, words
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "run", [ServableLoRA(export_dir=url or bucket)])
    with pytest.raises(PreflightError, match=words):
        trainer.train()
    assert trainer.state.global_step == 0
    for call in (lambda: verify(url or bucket), lambda: fix(adapter.path, out=url or bucket)):
        with pytest.raises(UsageError, match=words):
            call()


def test_a_failed_upload_keeps_the_local_copy_and_is_tried_again(base, storage, bucket, proxy, tmp_path, caplog):
    proxy.refuses = lambda method, path: method == "PUT" and path.endswith(f"step-2/{FILES[0]}")
    trainer = train(base, tmp_path / "run", bucket)
    assert trainer.state.global_step == 4
    assert f"kept in {tmp_path}/run/_exports/step-2" in caplog.text
    assert verify(tmp_path / "run/_exports/step-2").verdict == "servable"
    assert not any(key.startswith("step-2") for key in storage.keys(bucket))
    proxy.refuses = lambda method, path: False
    trainer.save_model()
    assert [row.step for row in verify(bucket).adapters] == [2, 4]
    assert bytes(storage.client(bucket).get("latest").bytes()) == b"step-4"


def test_a_failed_move_of_latest_is_made_up_for(base, storage, bucket, proxy, tmp_path):
    proxy.refuses = lambda method, path: method == "PUT" and path.endswith("/latest")
    trainer = train(base, tmp_path / "run", bucket)
    proxy.refuses = lambda method, path: False
    trainer.save_model(tmp_path / "again")
    assert bytes(storage.client(bucket).get("latest").bytes()) == b"step-4"


def test_the_end_of_a_run_tries_a_dead_bucket_once_and_not_for_each_export(base, bucket, proxy, tmp_path):
    proxy.refuses = lambda method, path: "step-" in path
    trainer = train(base, tmp_path / "run", bucket)
    proxy.seen.clear()
    trainer.save_model()
    assert {"step-4" in path for _, path, _ in proxy.seen} == {True}


def test_a_folder_of_several_runs_is_refused_before_any_download(adapter, storage, bucket, proxy):
    for name in "ab":
        storage.put_folder(adapter.path, f"{bucket}/{name}")
    assert "holds 2 adapters" in CliRunner().invoke(app, ["serve", bucket, "--print"]).stderr
    assert len(proxy.seen) == 1


def test_a_bucket_that_hangs_does_not_hold_up_a_step(base, storage, bucket, proxy, tmp_path):
    last_step = threading.Event()
    waited = []

    class Releases(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                last_step.set()

    proxy.refuses = lambda method, path: "step-2" in path and waited.append(last_step.wait(20))
    train(base, tmp_path / "run", bucket, Releases())
    assert set(waited) == {True}
    assert len(verify(bucket).adapters) == 2


def test_fix_from_a_bucket_into_a_bucket(adapter, storage, bucket):
    sound = adapter.tensors
    storage.put_folder(adapter.rename(".mlp.", "._orig_mod.mlp.").path, f"{bucket}/broken")
    result = CliRunner().invoke(app, ["fix", f"{bucket}/broken", "--out", f"{bucket}/fixed", "--json"])
    assert result.exit_code == 0
    assert json.loads(result.stdout)["adapters"][0]["path"] == f"{bucket}/fixed"
    assert storage.keys(f"{bucket}/fixed") == FILES
    assert result.stderr == ""
    repaired = downloaded(verify(f"{bucket}/fixed").adapters[0]).tensors
    assert all(torch.equal(repaired[name], tensor) for name, tensor in sound.items())
    with pytest.raises(UsageError, match="already holds"):
        fix(adapter.path, out=f"{bucket}/fixed")
    assert fix(adapter.put({Q_B: torch.empty(0)}).path, out=f"{bucket}/none").verdict == "unservable"
    assert storage.keys(f"{bucket}/none") == []


def test_google_s_protocol(adapter, storage, bucket, proxy, tmp_path, monkeypatch):
    url = bucket.replace("s3://", "gs://")
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(UsageError, match=r"no credentials were found\. Set GOOGLE"):
        verify(url)
    storage.allow_anyone(tmp_path.name)
    monkeypatch.setenv("GOOGLE_BASE_URL", proxy.url)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "anything")
    assert fix(adapter.path, out=url).verdict == "servable"
    assert storage.keys(bucket) == FILES
    (row,) = verify(url).adapters
    assert row.path == url
    assert torch.equal(downloaded(row).tensors[Q_B], adapter.tensors[Q_B])


def test_a_merged_model_in_a_bucket(adapter, bucket):
    assert fix(adapter.path, out=bucket, merge=True).verdict == verify(bucket).verdict == "servable"


def test_a_server_that_never_answers(bucket, proxy, monkeypatch):
    monkeypatch.setattr(object_storage, "_LIST_SECONDS", 0.2)
    proxy.refuses = lambda method, path: (done.wait(20), True)
    done = threading.Event()
    with pytest.raises(UsageError, match="no answer within"):
        verify(bucket)
    done.set()


@pytest.mark.parametrize("fault", ["stalls", "is cut off", "fills the disk"])
def test_a_download_that_fails_leaves_nothing_in_the_cache(adapter, storage, bucket, proxy, monkeypatch, fault):
    def deliver(path, content):
        is_hit = path.endswith(".safetensors") and fault != "fills the disk"
        done.wait(20 * (is_hit and fault == "stalls"))
        return content[:1000] if is_hit else content

    storage.put_folder(adapter.path, bucket)
    monkeypatch.setattr(object_storage, "ANSWER_SECONDS", 2)
    monkeypatch.setattr(object_storage, "SLOWEST_BYTES_PER_SECOND", 1)  # as if the file were huge
    done = threading.Event()
    proxy.delivers = deliver
    cause = {
        "stalls": "no answer within 2 s",
        "is cut off": "Check the network",
        "fills the disk": "If the disk is full",
    }
    with full_disk() if fault == "fills the disk" else nullcontext(), pytest.raises(UsageError, match=cause[fault]):
        verify(bucket)
    done.set()
    proxy.delivers = lambda path, content: content
    torch.testing.assert_close(downloaded(verify(bucket).adapters[0]).tensors, adapter.tensors, rtol=0, atol=0)


def test_the_empty_objects_that_a_console_makes_for_folders(adapter, storage, bucket):
    storage.put_folder(adapter.path, f"{bucket}/latest")
    for folder in ("", "latest/"):
        storage.put(f"{bucket.removeprefix('s3://')}/{folder}", "")
    assert verify(bucket).verdict == verify(f"{bucket}/latest").verdict == "servable"


@pytest.mark.parametrize("url", ["az://container/run", "s3://", "s3://bucket/a/../b", "s3://bucket/a//b", "s3://b/\n"])
def test_what_is_not_a_folder_in_a_bucket(url):
    with pytest.raises(UsageError, match="is not a folder in a bucket"):
        ServableLoRA(export_dir=url)


def test_a_url_that_has_been_through_pathlib():
    with pytest.raises(UsageError, match="as text"):
        ServableLoRA(export_dir=Path("s3://bucket/run"))


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(UsageError, match="`buckets` extra"):
        verify("gs://bucket/run")


def test_a_store_without_conditional_writes_is_found_before_training(base, bucket, proxy, tmp_path):
    proxy.refusal = 501
    proxy.lacks_conditions = True
    with pytest.raises(PreflightError, match="lacks conditional writes"):
        train(base, tmp_path / "run", bucket)


@pytest.mark.parametrize("seconds", [4, pytest.param(40, marks=pytest.mark.sweep)])
def test_an_upload_outlasts_an_outage(adapter, storage, bucket, proxy, seconds):
    began = []

    def is_out(method, path):
        if path.endswith(".safetensors"):
            began.append(time.monotonic())
        return bool(began) and time.monotonic() < began[0] + seconds

    proxy.refusal = 503
    proxy.refuses = is_out
    assert fix(adapter.path, out=bucket).verdict == "servable"
    assert storage.keys(bucket) == FILES
    assert len(began) > 4  # which is all that the client tries by itself


@pytest.mark.parametrize("source", ["the credentials file", "a program"])
def test_a_profile_gives_the_credentials_and_the_endpoint(adapter, storage, bucket, tmp_path, monkeypatch, source):
    storage.put_folder(adapter.path, bucket)
    key, secret, endpoint = (
        storage.variables[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
    )
    folder = tmp_path / "home/.aws"
    folder.mkdir(parents=True)
    config = f"[profile team]\nregion = us-east-1\nendpoint_url = {endpoint}\n"
    if source == "a program":
        (folder / "login").write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}))
        config += f"credential_process = cat {folder / 'login'}\n"
    else:
        (folder / "credentials").write_text(f"[team]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
    (folder / "config").write_text(config)

    for name in storage.variables:
        if name.startswith("AWS_") and "METADATA" not in name:
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert aws.store_arguments()["endpoint"] == endpoint  # first, so that no request can go anywhere else
    assert verify(bucket).verdict == "servable"

    monkeypatch.setenv("AWS_PROFILE", "taem")
    with pytest.raises(UsageError, match=r"profile \(taem\) could not be found"):
        verify(bucket)
