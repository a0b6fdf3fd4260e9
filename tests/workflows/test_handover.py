"""`serve --print --format`, read back by Docker Compose itself and checked against Kubernetes' schemas."""

import json
import shlex
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.cli import app
from tests.support import systems

FLAGS = ["--port", "9000", "-tp", "2", "--api-key", "hush", "--served-model-name", "$HOME $(X): #y", "1e3", "no"]


def printed(form, *words):
    result = CliRunner().invoke(app, ["serve", "--print", "--format", form, "--vllm", "0.34", *map(str, words)])
    assert "hush" not in result.output
    return result.stdout if result.exit_code == 0 else (result.exit_code, result.stdout, result.stderr)


@pytest.fixture
def checkpoint(even_adapter, tmp_path):
    return even_adapter.copy(tmp_path / "my $run/Pirate_2/step-12").path


def test_json_has_the_shell_s_command_under_the_run_s_name(even_base, checkpoint):
    found = json.loads(printed("json", checkpoint, "--", *FLAGS))
    shell = shlex.split(printed("shell", checkpoint, "--", *FLAGS))
    assert found["argv"][:-1] == shell[:-1]
    assert found["argv"][-1] == f"Pirate_2={checkpoint}"
    assert shell[-1] == f"step-12={checkpoint}"
    assert found["container"] == {
        "image": "vllm/vllm-openai:v0.34.0",
        "command": [*found["argv"], "--host", "0.0.0.0"],
        "port": 9000,
        "host": None,
        "gpus": 2,
        "volumes": sorted([str(even_base), str(checkpoint)]),
        "secrets": ["VLLM_API_KEY"],
        "health_url": "http://127.0.0.1:9000/health",
    }


@pytest.mark.slow
def test_docker_compose_accepts_the_file_and_reads_the_same_command(checkpoint, tmp_path):
    (tmp_path / "compose.yaml").write_text(printed("compose", checkpoint, "--", *FLAGS))
    command = [systems.program("docker-compose"), "--file", tmp_path / "compose.yaml", "config", "--format", "json"]
    assert "VLLM_API_KEY" in subprocess.run(command, env={}, capture_output=True, text=True).stderr
    read = subprocess.check_output(command, env={"VLLM_API_KEY": "key", "HOME": str(tmp_path)}, text=True)
    service = json.loads(read.replace("$$", "$"))["services"]["vllm-pirate-2"]  # it escapes what it prints
    wanted = json.loads(printed("json", checkpoint, "--", *FLAGS))["container"]
    assert service["image"] == wanted["image"]
    assert service["entrypoint"] + service["command"] == wanted["command"]
    assert [each["source"] for each in service["volumes"] if each.get("read_only")] == wanted["volumes"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 2
    assert service["ports"][0]["host_ip"] == "127.0.0.1"
    assert service["ports"][0]["target"] == 9000


@pytest.mark.slow
def test_the_health_check_of_compose_tells_a_running_server_from_none(checkpoint, engine):
    def status(port):
        service = yaml.safe_load(printed("compose", checkpoint, "--", "--port", port))["services"]["vllm-pirate-2"]
        return subprocess.run(service["healthcheck"]["test"][1:], capture_output=True).returncode

    assert status(engine.server.port) == 0
    assert status(systems.free_port()) == 1


@pytest.mark.slow
def test_the_kubernetes_objects_fit_their_schemas(checkpoint):
    import kubernetes_validate

    deployment, service = yaml.safe_load_all(text := printed("kubernetes", checkpoint, "--", *FLAGS))
    for each in (deployment, service):
        kubernetes_validate.validate(each, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(next(yaml.safe_load_all(text.replace("mountPath", "path"))), "1.34", strict=True)
    pod = deployment["spec"]["template"]["spec"]
    wanted = json.loads(printed("json", checkpoint, "--", *FLAGS))["container"]
    (server,) = pod["containers"]
    assert [word.replace("$$", "$") for word in server["command"] + server["args"]] == wanted["command"]
    assert "$$(X)" in text
    assert '"1e3"' in text
    assert [each["hostPath"]["path"] for each in pod["volumes"] if "hostPath" in each] == wanted["volumes"]
    assert server["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert server["readinessProbe"]["httpGet"]["path"] == "/health"


def test_files_that_flags_and_links_name_are_mounted(adapter, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blobs").mkdir()
    (weights := adapter.path / "adapter_model.safetensors").rename(tmp_path / "blobs/1")
    weights.symlink_to("../blobs/1")
    (tmp_path / "t.jinja").write_bytes((base / "chat_template.jinja").read_bytes())
    found = json.loads(printed("json", "adapter", "--", "--chat-template", "t.jinja"))["container"]
    assert set(found["volumes"]) == {str(base), *(str(tmp_path / name) for name in ("adapter", "blobs", "t.jinja"))}
    assert str(tmp_path / "t.jinja") in found["command"]


def test_nothing_is_printed_for_what_would_not_run(adapter):
    assert printed("compose", adapter.path, "--", "--dtype", "float32")[:2] == (1, "")
    assert printed("kubernetes", adapter.path, "--", "--uds", "socket")[:2] == (2, "")
    assert CliRunner().invoke(app, ["serve", str(adapter.path), "--format", "json"]).exit_code == 2


@pytest.mark.parametrize(
    "inner",
    ["", "checkpoint-12", "step-4.2", "checkpoint-2/servable/default", "global_step_9/actor/lora_adapter", "final"],
)
def test_an_adapter_is_named_after_its_run(inner, tmp_path):
    assert name_by_run(tmp_path / "my pirate" / inner) == "my-pirate"
