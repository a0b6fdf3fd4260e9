"""The real Hub client, against a small server on loopback that answers as the Hub does."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from servable_lora import ServableLoRA, fix
from tests.support import tiny
from tests.support.sampling import in_the_sweep

pytestmark = pytest.mark.slow

COMMIT = "ab" * 20


@pytest.fixture
def hub(base, adapter, tmp_path):
    """Runs `verify` against it, and gives the exit status, what was printed, and the files that were sent whole."""
    repositories = {"acme/tiny": base, "acme/ailing": base, "acme/whole": base, "acme/pirate": adapter.path}
    sent = set()
    ended = threading.Event()
    repositories["acme/converted"] = tmp_path / "repository"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, rest = self.path[1:].partition("/resolve/")
            if name.startswith("acme/silent-"):
                if rest.endswith(f"/{name.removeprefix('acme/silent-')}"):
                    return ended.wait(60)
                name = "acme/tiny"
            path = repositories.get(name, tmp_path / "nothing") / rest.partition("/")[2]
            if name not in repositories:
                return self.reply(*((403, "GatedRepo") if name == "acme/gated" else (404, "RepoNotFound")))
            if name == "acme/ailing" and "token" in path.name:
                return self.reply(409, "")
            if not path.is_file():
                return self.reply(404, "EntryNotFound")
            if name == "acme/whole" and self.command == "GET" and path.suffix == ".safetensors":
                return self.reply_for_ever(path.read_bytes())
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            if self.command == "GET" and not last:
                sent.add(f"{name}/{path.name}")
            return self.reply(206 if last else 200, "", path.read_bytes()[int(first) : int(last) + 1 if last else None])

        do_HEAD = do_GET

        def reply_for_ever(self, start):
            """As a mirror that ignores `Range` does for a huge file."""
            self.send_response(200)
            self.send_header("Content-Length", 1 << 40)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(start)
                while not ended.wait(0.01):
                    self.wfile.write(bytes(1 << 16))

        def reply(self, status, error, body=b""):
            self.send_response(status)
            headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
            for header, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def verify(*words):
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        variables |= {"HF_HUB_ETAG_TIMEOUT": "9999", "HF_HUB_DOWNLOAD_TIMEOUT": "9999"}
        impatient = "from servable_lora.storage import hub; hub.ANSWER_SECONDS = 4;" * ("silent" in str(words[-1]))
        code = f"{impatient}from servable_lora.__main__ import main; main()"
        command = [sys.executable, "-c", code, "verify", "--json", *map(str, words)]
        done = subprocess.run(
            command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True, timeout=50
        )
        return done.returncode, done.stdout or done.stderr, sent

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield verify
        ended.set()
        server.shutdown()


def test_an_adapter_and_its_base_by_their_ids(hub, adapter):
    adapter.configure(base_model_name_or_path="acme/tiny")
    code, out, sent = hub("acme/pirate")
    argv = json.loads(out)["adapters"][0]["serve"]["argv"]
    assert code == 0
    assert argv[2:5] == ["acme/tiny", "--revision", COMMIT]
    assert argv[-1].startswith("pirate=")
    assert {name for name in sent if name.endswith("safetensors")} == {"acme/pirate/adapter_model.safetensors"}


@pytest.mark.parametrize(("name", "remedy"), [("acme/gated", "accept its licence"), ("acme/private", "hf auth login")])
def test_a_repository_out_of_reach(hub, adapter, name, remedy):
    code, out, _ = hub(adapter.path, "--base", name)
    assert code == 3
    assert remedy in out
    code, out, _ = hub(name)
    assert code == 2
    assert remedy in out


def test_a_converted_adapter_is_fetched_from_where_its_manifest_points(hub, adapter, tmp_path):
    fix(adapter.path, out=tmp_path / "converted")
    manifest = json.loads((tmp_path / "converted/servable_manifest.json").read_text())
    manifest |= {"adapter_path": "servable/default", "beside": manifest["files"]}
    shutil.copytree(tmp_path / "converted", tmp_path / "repository")
    shutil.copytree(tmp_path / "converted", tmp_path / "repository/servable/default")
    (tmp_path / "repository/servable_manifest.json").write_text(json.dumps(manifest))
    code, out, _ = hub("acme/converted")
    assert code == 0
    assert json.loads(out)["adapters"][0]["path"].endswith("servable/default")


@pytest.mark.parametrize("file", ["config.json", *in_the_sweep("tokenizer_config.json", "model.safetensors")])
def test_a_hub_that_accepts_and_never_answers(hub, adapter, file):
    code, out, _ = hub(adapter.path, "--base", f"acme/silent-{file}")
    assert code == 3
    assert "no answer within" in out


def test_a_base_model_in_shards(hub, adapter, base, tmp_path):
    tiny.load(base).save_pretrained(tmp_path / "repository", max_shard_size="40KB")
    assert len(list((tmp_path / "repository").glob("*.safetensors"))) > 8
    assert hub(adapter.path, "--base", "acme/converted")[0] == 0


def test_a_failed_request_is_not_taken_for_a_file_that_does_not_exist(hub, adapter):
    code, out, _ = hub(adapter.path, "--base", "acme/ailing")
    assert code == 3
    assert "cannot be reached" in out


def test_the_weights_are_compared_through_range_reads(hub, base, tmp_path):
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / "run", [ServableLoRA()], max_steps=2)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(tmp_path / "repository", max_shard_size="200KB")
    code, out, _ = hub(tmp_path / "run", "--base", "acme/tiny")
    assert code == 0
    assert "base weights" in json.loads(out)["adapters"][0]["checks"]["compared"]
    code, out, _ = hub(tmp_path / "run", "--base", "acme/whole")
    assert code == 0
    assert "base weights" in json.loads(out)["adapters"][0]["checks"]["compared"]
    code, out, sent = hub(tmp_path / "run", "--base", "acme/converted")
    assert code == 1
    assert "other-base-weights" in out
    assert not [name for name in sent if name.endswith("safetensors")]
