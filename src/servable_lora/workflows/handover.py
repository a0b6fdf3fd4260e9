"""A serve command as a file for Docker Compose or Kubernetes."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import yaml

from servable_lora.engines.launcher import Container

_HUB_CACHE = "/root/.cache/huggingface"
_START_SECONDS = 1800  # a large model may have to be downloaded first
_ANSWER_SECONDS = 25  # one engine takes a second to answer the health check, and up to twenty under load
_OPTIONAL_SECRET = "HF_TOKEN"  # only a gated or private model needs it


def compose(container: Container, names: Sequence[str]) -> str:
    """Return a Docker Compose file that runs the container."""
    host = container.host
    if host is None or host == "localhost":
        host = "127.0.0.1"

    volumes: list[object] = [
        {"source": _escaped(path), "target": _escaped(path), "type": "bind", "read_only": True}
        for path in container.volumes
    ]
    volumes.append(f"hub-cache:{_HUB_CACHE}")
    gpus = {"driver": "nvidia", "count": container.gpus, "capabilities": ["gpu"]}
    health_check = f"import ssl, urllib.request as r; r.urlopen({container.health_url!r}, context=ssl.SSLContext())"

    arguments = [_escaped(word) for word in container.command[2:]]
    arguments += [f"{flag}={_compose_variable(name)}" for flag, name in container.secret_flags.items()]
    environment = {name: _escaped(value) for name, value in container.variables.items()}
    environment |= {name: _compose_variable(name) for name in container.secrets}

    service = {
        "image": container.image,
        "entrypoint": container.command[:2],
        "command": arguments,
        "environment": environment,
        "ports": [{"host_ip": _escaped(host), "published": str(container.port), "target": container.port}],
        "volumes": volumes,
        "ipc": "host",
        "deploy": {"resources": {"reservations": {"devices": [gpus]}}},
        "healthcheck": {
            "test": ["CMD", "python3", "-c", health_check],
            "interval": "10s",
            "timeout": f"{_ANSWER_SECONDS}s",
            "start_period": f"{_START_SECONDS}s",
        },
        "restart": "unless-stopped",
    }
    return _as_yaml({"services": {_label(container, names): service}, "volumes": {"hub-cache": {}}})


def _compose_variable(name: str) -> str:
    """Return the text with which Compose takes a secret from the environment, and fails if a needed one is not set."""
    if name == _OPTIONAL_SECRET:
        return f"${{{name}:-}}"
    return f"${{{name}:?set it}}"


def _escaped(text: str) -> str:
    """Double each `$`, so that Compose and Kubernetes do not take it for the start of a variable."""
    return text.replace("$", "$$")


def kubernetes(container: Container, names: Sequence[str]) -> str:
    """Return a Kubernetes Deployment that runs the container, and a Service for it."""
    name = _label(container, names)
    url = urlsplit(container.health_url)
    labels = {"app.kubernetes.io/name": name}
    probe = {
        "httpGet": {"path": url.path, "port": "http", "scheme": url.scheme.upper()},
        "periodSeconds": 10,
        "timeoutSeconds": _ANSWER_SECONDS,
    }

    arguments = [_escaped(word) for word in container.command[2:]]
    arguments += [f"{flag}=$({key})" for flag, key in container.secret_flags.items()]
    variables: list[object] = [{"name": key, "value": _escaped(value)} for key, value in container.variables.items()]
    for key in container.secrets:
        secret = {"name": name, "key": key, "optional": key == _OPTIONAL_SECRET}
        variables.append({"name": key, "valueFrom": {"secretKeyRef": secret}})

    mounts = []
    volumes = []
    for number, path in enumerate(container.volumes, 1):
        mounts.append({"name": f"files-{number}", "mountPath": path, "readOnly": True})
        volumes.append({"name": f"files-{number}", "hostPath": {"path": path}})

    server = {
        "name": container.command[0],
        "image": container.image,
        "command": container.command[:2],
        "args": arguments,
        "env": variables,
        "ports": [{"name": "http", "containerPort": container.port}],
        "resources": {"limits": {"nvidia.com/gpu": str(container.gpus)}},
        "volumeMounts": [
            *mounts,
            {"name": "hub-cache", "mountPath": _HUB_CACHE},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
        "startupProbe": {**probe, "failureThreshold": _START_SECONDS // 10},
        "readinessProbe": probe,
    }
    pod = {
        "enableServiceLinks": False,  # a service named vllm would set VLLM_PORT, which vLLM reads
        "containers": [server],
        "volumes": [
            *volumes,
            {"name": "hub-cache", "emptyDir": {}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        ],
    }

    metadata = {"name": name, "labels": labels}
    deployment = {
        "replicas": 1,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    service = {"selector": labels, "ports": [{"name": "http", "port": container.port, "targetPort": "http"}]}
    return _as_yaml(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    )


def _label(container: Container, names: Sequence[str]) -> str:
    """Return a name for the service that is valid as a host name. A hash stands for what that cannot hold."""
    text = f"{container.command[0]}-{names[0].lower()}"
    label = re.sub(r"[^a-z0-9]+", "-", text)
    if text.isascii() and len(label) <= 63:
        return label.strip("-")
    start = label[:54].strip("-")
    return f"{start}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def text(self, value: str) -> Any:
        """Quote a string unless it is sure to be read as one.

        PyYAML leaves `1e3` and `y` without quotes, and other readers take them for a number and a truth value.
        """
        is_plain = re.match(r"[A-Za-z/]..|--", value) or value in ("v1", "-c")
        style = None if is_plain else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", value, style=style)


_Dumper.add_representer(str, _Dumper.text)


def _as_yaml(*documents: object) -> str:
    return str(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=10**6))
