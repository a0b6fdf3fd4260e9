"""A serve command as a file for Docker Compose or Kubernetes."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import yaml

from servable_lora.engines.launcher import Container

_HUB_CACHE = "/root/.cache/huggingface"
_START_SECONDS = 1800  # a large model may have to be downloaded first
_OPTIONAL_SECRET = "HF_TOKEN"  # only a gated or private model needs it


def compose(container: Container, names: Sequence[str]) -> str:
    def literal(text: str) -> str:
        return text.replace("$", "$$")

    host = {None: "127.0.0.1", "localhost": "127.0.0.1"}.get(container.host, container.host)
    check = f"import ssl, urllib.request as r; r.urlopen({container.health_url!r}, context=ssl.SSLContext())"
    bind = {"type": "bind", "read_only": True}
    service = {
        "image": container.image,
        "entrypoint": container.command[:2],
        "command": list(map(literal, container.command[2:])),
        "environment": {
            name: f"${{{name}:-}}" if name == _OPTIONAL_SECRET else f"${{{name}:?set it}}" for name in container.secrets
        },
        "ports": [{"host_ip": literal(str(host)), "published": str(container.port), "target": container.port}],
        "volumes": [
            *({"source": literal(path), "target": literal(path), **bind} for path in container.volumes),
            f"hub-cache:{_HUB_CACHE}",
        ],
        "ipc": "host",
        "deploy": {
            "resources": {
                "reservations": {"devices": [{"driver": "nvidia", "count": container.gpus, "capabilities": ["gpu"]}]}
            }
        },
        "healthcheck": {
            "test": ["CMD", "python3", "-c", check],
            "interval": "10s",
            "start_period": f"{_START_SECONDS}s",
        },
        "restart": "unless-stopped",
    }
    return _as_yaml({"services": {_label(container, names): service}, "volumes": {"hub-cache": {}}})


def kubernetes(container: Container, names: Sequence[str]) -> str:
    name = _label(container, names)
    url = urlsplit(container.health_url)
    labels = {"app.kubernetes.io/name": name}
    volumes = list(enumerate(container.volumes, 1))
    probe = {"httpGet": {"path": url.path, "port": "http", "scheme": url.scheme.upper()}, "periodSeconds": 10}
    server = {
        "name": container.command[0],
        "image": container.image,
        "command": container.command[:2],
        "args": [word.replace("$", "$$") for word in container.command[2:]],
        "env": [
            {
                "name": key,
                "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": key == _OPTIONAL_SECRET}},
            }
            for key in container.secrets
        ],
        "ports": [{"name": "http", "containerPort": container.port}],
        "resources": {"limits": {"nvidia.com/gpu": str(container.gpus)}},
        "volumeMounts": [
            *({"name": f"files-{number}", "mountPath": path, "readOnly": True} for number, path in volumes),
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
            *({"name": f"files-{number}", "hostPath": {"path": path}} for number, path in volumes),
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
    """Valid as a host's name."""
    return re.sub(r"[^a-z0-9]+", "-", f"{container.command[0]}-{names[0].lower()}")[:63].strip("-")


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def text(self, value: str) -> Any:
        """PyYAML leaves `1e3` and `y` without quotes, and other readers take them for a number and a truth value."""
        is_plain = re.match(r"[A-Za-z/]..|--", value) or value in ("v1", "-c")
        return self.represent_scalar("tag:yaml.org,2002:str", value, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.text)


def _as_yaml(*documents: object) -> str:
    return str(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=10**6))
