"""`serve --print --format`, read back by Docker Compose itself and checked against Kubernetes' schemas."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from examples import cpu_vllm
from servable_lora import deploy
from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.cli import app
from servable_lora.engines.mounts import hub_variables
from tests.support import sglang, systems, tiny, vllm
from tests.support.adapters import train_adapter

FLAGS = ["--port", "9000", "-tp", "2", "--api-key", "hush", "--served-model-name", "$HOME $(X): #y", "1e3", "no"]


def printed(form, *words, engine=("--vllm", "0.34")):
    result = CliRunner().invoke(app, ["serve", "--print", "--format", form, *engine, *map(str, words)])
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
        "variables": {},
        "secret_flags": {},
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
    assert server["readinessProbe"]["timeoutSeconds"] > 20  # for as long as SGLang's route may take
    assert server["startupProbe"]["timeoutSeconds"] > 20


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


ON_SGLANG = ("--sglang", sglang.VERSION)


def as_in_the_hub_cache(folder, cache):
    """Return a snapshot whose files link to the repository's blobs, and those to the store of all repositories."""
    snapshot = cache / "models--acme--tiny/snapshots/abc"
    blobs = cache / "models--acme--tiny/blobs"
    for each in (snapshot, blobs, cache / "blobs/ab"):
        each.mkdir(parents=True)
    for number, file in enumerate(folder.iterdir()):
        shutil.copy(file, cache / f"blobs/ab/{number}")
        (blobs / str(number)).symlink_to(f"../../blobs/ab/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    return snapshot


@pytest.mark.parametrize("through_a_link", [False, True])
def test_every_file_can_be_read_where_only_the_volumes_are(adapter, base, tmp_path, through_a_link):
    model = as_in_the_hub_cache(base, tmp_path / "hub")
    if through_a_link:
        (tmp_path / "current").symlink_to(model)
        model = tmp_path / "current"
    container = json.loads(printed("json", adapter.path, "--base", model))["container"]

    root = tmp_path / "root"
    for volume in container["volumes"]:
        inside = root / volume.lstrip("/")
        inside.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "--recursive", "-H", volume, inside], check=True)  # a mount follows only that link
    for file in base.iterdir():
        assert (root / container["command"][2].lstrip("/") / file.name).read_bytes() == file.read_bytes()


@pytest.mark.slow
@pytest.mark.sweep
def test_the_compose_file_starts_and_takes_a_deployment_where_only_its_volumes_are(base, tmp_path, tmp_path_factory):
    """A mount namespace stands for the container, and the CPU build for the image."""
    model = as_in_the_hub_cache(base, tmp_path / "hub")
    (first, first_model), (second, second_model) = (train_adapter(model, tmp_path / f"run-{n}", n) for n in (8, 16))
    file = yaml.safe_load(printed("compose", f"pirate={first.path}", "--for-deploy", "--base", model))
    (service,) = file["services"].values()

    outside = tmp_path_factory.mktemp("outside")
    steps = [f"mount --bind {tmp_path} {outside}", f"mount -t tmpfs none {tmp_path}"]
    for volume in service["volumes"][:-1]:
        source = outside / os.path.relpath(volume["source"], tmp_path)
        make = "mkdir -p" if os.path.isdir(volume["source"]) else "install -D /dev/null"  # noqa: PTH112
        steps += [f"{make} {volume['target']}", f"mount --bind -o ro {source} {volume['target']}"]
    steps += [f"mount -t tmpfs none {outside}", f"test ! -e {first.path}", 'exec "$@"']

    server = cpu_vllm.Server(systems.free_port())
    engine = [systems.python_of("vllm"), "-m", "vllm.entrypoints.launchers.api_server.entry", "--model"]
    flags = [*cpu_vllm.CPU_FLAGS.split(), "--host", "127.0.0.1", "--port", str(server.port)]
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", "; ".join(steps), "sh"]
    command += [*engine, *service["command"], *flags]
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0", **service["environment"], **vllm.FORKED}
    logs = tmp_path_factory.mktemp("logs")
    with cpu_vllm.running(command, server, cwd=logs, log=logs / "vllm.log", **variables):
        running = vllm.Engine(server, str(model))
        assert running.error("pirate", tiny.log_probabilities(first_model)) < 1e-3
        assert deploy(second.path, to=running.url, name="pirate").verdict == "servable"
        assert running.error("pirate", tiny.log_probabilities(second_model)) < 1e-3


def test_names_without_latin_letters_give_different_services(adapter):
    names = set()
    for name in ("海盗", "诗人"):
        deployment, _ = yaml.safe_load_all(printed("kubernetes", f"{name}={adapter.path}"))
        names.add(deployment["metadata"]["name"])
    assert len(names) == 2
    assert all(re.fullmatch(r"vllm-[0-9a-f]{8}", name) for name in names)


@pytest.mark.parametrize(
    ("endpoint", "variables", "secrets"),
    [
        ("https://mirror.example", {"HF_ENDPOINT": "https://mirror.example"}, ["HF_TOKEN"]),
        ("https://me:hush@mirror.example", {}, ["HF_TOKEN", "HF_ENDPOINT"]),
    ],
)
def test_a_mirror_reaches_the_container_and_its_password_is_not_printed(monkeypatch, endpoint, variables, secrets):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    assert hub_variables("acme/tiny") == (variables, secrets)
    assert hub_variables("/models/tiny") == ({}, [])


@pytest.mark.slow
def test_sglang_gets_its_keys_from_the_environment(adapter, tmp_path):
    import kubernetes_validate

    words = [adapter.path, "--for-deploy", "--", "--api-key", "hush"]
    (tmp_path / "compose.yaml").write_text(printed("compose", *words, engine=ON_SGLANG))
    command = [systems.program("docker-compose"), "--file", tmp_path / "compose.yaml", "config", "--format", "json"]
    keys = {"SGLANG_API_KEY": "one", "SGLANG_ADMIN_API_KEY": "two"}
    (service,) = json.loads(subprocess.check_output(command, env=keys | {"HOME": str(tmp_path)}))["services"].values()
    assert service["command"][-2:] == ["--api-key=one", "--admin-api-key=two"]

    deployment, _ = yaml.safe_load_all(printed("kubernetes", *words, engine=ON_SGLANG))
    kubernetes_validate.validate(deployment, "1.34", strict=True)
    (server,) = deployment["spec"]["template"]["spec"]["containers"]
    assert server["args"][-1] == "--admin-api-key=$(SGLANG_ADMIN_API_KEY)"
    assert [variable["name"] for variable in server["env"]] == list(keys)


def test_a_server_that_takes_deployments_is_never_open_without_a_key(adapter):
    assert "--host 127.0.0.1" in printed("shell", adapter.path, "--for-deploy")
    assert printed("shell", adapter.path, "--for-deploy", "--", "--host", "0.0.0.0")[0] == 2
    assert "VLLM_API_KEY" in printed("kubernetes", adapter.path, "--for-deploy")
