"""`servable_manifest.json`: what was saved, on what, and whether it is servable."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import msgspec

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import EvidenceLevel, Probe, Repair, SmokeResult, Training
from servable_lora.artifacts.findings import Finding, Verdict
from servable_lora.artifacts.fingerprint import Fingerprint, WeightComparison
from servable_lora.artifacts.lora_config import CONFIG_FILE, LoraConfig
from servable_lora.artifacts.pooling import Pooling
from servable_lora.artifacts.prompt_record import Prompt
from servable_lora.artifacts.report import Serve
from servable_lora.artifacts.versions import VersionSource, parse_version
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.scanning import Digest
from servable_lora.formats.small_files import read_small, refuse_large_json
from servable_lora.storage import atomic

MANIFEST_FILE = "servable_manifest.json"
PUBLISHED_LAST = ("config.json", CONFIG_FILE, MANIFEST_FILE)
"""Until its config is there, nothing loads a folder."""

_LIST_OF_NUMBERS = re.compile(r"\[\n([-+.e\d,\s]+)\]")


class EngineRecord(NamedTuple):
    """One engine's server, and what was found for it. Format 1 keeps these in fields that are named for the engines."""

    version: str
    source: VersionSource
    args: tuple[str, ...] | None
    is_cpu_build: bool = False
    verdict: Verdict = "inconclusive"
    serve: Serve | None = None
    smoke: SmokeResult | None = None


class TargetRecord(msgspec.Struct, frozen=True):
    """The vLLM server that the verdict is for."""

    vllm: str
    source: VersionSource
    args: tuple[str, ...] | None
    cpu_build: bool = False


class SglangRecord(msgspec.Struct, frozen=True):
    """The SGLang server that the adapter was checked for, and what was found for it."""

    version: str
    source: VersionSource
    args: tuple[str, ...] | None
    verdict: Verdict
    serve: Serve | None
    smoke: SmokeResult | None = None


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The record of one saved adapter. Its paths are relative, so that it stays valid when its folder moves."""

    schema_version: Literal[1]
    verdict: Verdict
    evidence: EvidenceLevel
    findings: tuple[Finding, ...]
    adapter_path: str
    files: dict[str, Digest]
    """The files in `adapter_path` that vLLM reads."""
    beside: dict[str, Digest] = {}
    """If `adapter_path` is a subfolder, the trainer's adapter files in the manifest's own."""
    target: TargetRecord
    serve: Serve | None
    """To be run in the manifest's folder."""
    repairs: tuple[Repair, ...] = ()
    training: Training | None
    """Null if `fix` wrote it for an adapter that had no manifest."""
    lora: LoraConfig | None
    prompt: Prompt | None
    pooling: Pooling | None = None
    """For an embedding model that sentence-transformers trained."""
    smoke: SmokeResult | None = None
    probe: Probe | None = None
    libraries: dict[str, str]
    base: BaseModel | None
    base_weights: WeightComparison | None = None
    """How `fingerprint` compared with the files of `base`."""
    fingerprint: Fingerprint = {}
    sglang: SglangRecord | None = None
    only_sglang: bool = False
    """Whether vLLM was left out. Otherwise `verdict` and `findings` are for both engines, and the rest for vLLM."""

    @property
    def engines(self) -> dict[str, EngineRecord]:
        """The servers that it was written for, by the engine's key."""
        records = {}
        if not self.only_sglang:
            target = self.target
            records["vllm"] = EngineRecord(
                target.vllm, target.source, target.args, target.cpu_build, self.verdict, self.serve, self.smoke
            )
        if self.sglang:
            own = self.sglang
            records["sglang"] = EngineRecord(
                own.version, own.source, own.args, False, own.verdict, own.serve, own.smoke
            )
        return records


def engine_fields(records: Mapping[str, EngineRecord], placeholder: EngineRecord) -> dict[str, Any]:
    """The reverse of `Manifest.engines`. The format always has a `target`, for which `placeholder` can stand."""
    target = records.get("vllm", placeholder)
    fields = {
        "target": TargetRecord(target.version, target.source, target.args, target.is_cpu_build),
        "serve": next(iter(records.values())).serve,
        "smoke": target.smoke,
        "only_sglang": "vllm" not in records,
    }
    if "sglang" in records:
        own = records["sglang"]
        return fields | {"sglang": SglangRecord(own.version, own.source, own.args, own.verdict, own.serve, own.smoke)}
    return fields


class _Versioned(msgspec.Struct):
    schema_version: int


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    return decode_manifest(read_small(path)) if path.is_file() else None


def decode_manifest(content: bytes) -> Manifest:
    try:
        refuse_large_json(content, MANIFEST_FILE)
        version = msgspec.json.decode(content, type=_Versioned).schema_version
        if version > 1:
            raise ReadError(f"{MANIFEST_FILE} has format {version}, which needs a later release of servable-lora")
        manifest = msgspec.json.decode(content, type=Manifest)
        parse_version(manifest.target.vllm)
        if manifest.sglang:
            parse_version(manifest.sglang.version)
    except (msgspec.DecodeError, UsageError, RecursionError, UnicodeError) as error:
        raise ReadError(f"{MANIFEST_FILE} is not a valid manifest ({error})") from error
    for inner in map(PurePosixPath, [manifest.adapter_path, *manifest.files]):
        if inner.is_absolute() or ".." in inner.parts or "\0" in str(inner):
            raise ReadError(f"{MANIFEST_FILE} names a path outside its folder")
    base = manifest.base
    if base and any(word.startswith("-") or "\0" in word for word in (base.id, base.revision or "")):
        raise ReadError(f"{MANIFEST_FILE} names a base model that would be read as a flag of the serve command")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    atomic.write(folder / MANIFEST_FILE, encode_manifest(manifest))


def encode_manifest(manifest: Manifest) -> bytes:
    text = msgspec.json.format(msgspec.json.encode(manifest), indent=2).decode()
    text = _LIST_OF_NUMBERS.sub(_on_one_line, text)
    return f"{text}\n".encode()


def _on_one_line(numbers: re.Match[str]) -> str:
    return "[" + " ".join(numbers[1].split()) + "]"


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Manifest)}
