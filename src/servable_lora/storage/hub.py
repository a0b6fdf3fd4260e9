"""The Hugging Face Hub. Its client sets no total time limit, so each call to it gets a deadline here."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import huggingface_hub  # its parts are slow to import, and it imports them on first use

from servable_lora.errors import ReadError
from servable_lora.storage.deadlines import DeadlineError, in_background, in_parallel, within

ANSWER_SECONDS = 20
SLOWEST_BYTES_PER_SECOND = 100_000

_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAY_BE_LARGE = (".safetensors", ".bin", ".pt", ".model", "tokenizer.json", ".index.json")
_AT_ONCE = 8
_MOST_READ_BYTES = 25_000_000

T = TypeVar("T")


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def cached(name: str, revision: str | None, file: str, cache: Path | None = None) -> Path | None:
    """Return the repository's snapshot in the cache, or None if the cache does not have `file`."""
    if not is_id(name):
        return None
    try:
        path = huggingface_hub.try_to_load_from_cache(name, file, cache, revision)
    except (OSError, ValueError):
        return None
    return Path(path).parent if isinstance(path, str) else None


def snapshots(name: str, cache: Path | None = None) -> list[Path]:
    """Return the snapshot of each commit of the repository that is in the cache, even if only in part."""
    from huggingface_hub import constants

    repository = Path(cache or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    return sorted((repository / "snapshots").glob("*"))


def fetch(name: str, revision: str | None, file: str) -> Path:
    """Download one file into the cache, and return its snapshot folder, which is named after the commit."""
    with _explained():
        return _download(name, revision, file).parent


def fetch_present(name: str, snapshot: Path, files: Iterable[str]) -> None:
    """Download those of the files that the repository has. Offline, assume that the cache holds them all."""
    from huggingface_hub import errors

    for file in files:
        with _explained():
            if is_offline() or huggingface_hub.try_to_load_from_cache(name, file, revision=snapshot.name) is not None:
                continue  # it is there, or known not to exist
            try:
                _download(name, snapshot.name, file)
            except errors.EntryNotFoundError as error:
                response = getattr(error.__cause__, "response", None)
                status = getattr(response, "status_code", None)
                # With a mirror, a missing file can show as a local error whose cause is a 404.
                if isinstance(error, errors.LocalEntryNotFoundError) and status != 404:
                    raise


def _download(name: str, revision: str | None, file: str) -> Path:
    size = 0
    if file.endswith(_MAY_BE_LARGE):
        url = huggingface_hub.hf_hub_url(name, file, revision=revision)
        metadata = in_background(partial(huggingface_hub.get_hf_file_metadata, url))
        if within(ANSWER_SECONDS, metadata.exception) is None:  # the download will meet any error again
            size = metadata.result().size or 0

    download = partial(huggingface_hub.hf_hub_download, name, file, revision=revision)
    seconds = ANSWER_SECONDS + size / SLOWEST_BYTES_PER_SECOND
    return Path(within(seconds, download))


class RemoteTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int
    """Where its data starts in that file."""


@lru_cache(maxsize=2)  # a commit never changes
def fetch_tensors(name: str, snapshot: Path) -> dict[str, RemoteTensor]:
    """Return a model's tensors, from the headers of its weights files."""
    index = snapshot / "model.safetensors.index.json"
    fetch_present(name, snapshot, [index.name])

    with _explained("the Hub shows shapes only for safetensors weights (get the model with `hf download`)"):
        files = ["model.safetensors"]
        if index.exists():
            weight_map = json.loads(index.read_bytes())["weight_map"]
            files = sorted(set(weight_map.values()))
        headers = _in_parallel([partial(_read_header, name, snapshot, file) for file in files])

        tensors = {}
        for file, (header, data_start) in zip(files, headers, strict=True):
            for key, entry in header.items():
                start = data_start + entry["data_offsets"][0]
                tensors[key] = RemoteTensor(entry["dtype"], tuple(entry["shape"]), file, start)
        return tensors


def _read_header(name: str, snapshot: Path, file: str) -> tuple[dict[str, Any], int]:
    """Return the entries in the header of a safetensors file, and the offset at which their data starts."""
    length = int.from_bytes(_read_range(name, snapshot, file, 0, 8), "little")
    if length > _MOST_READ_BYTES:
        raise ReadError(f"{file} on the Hub is not a safetensors file")
    header = json.loads(_read_range(name, snapshot, file, 8, length))
    header.pop("__metadata__", None)
    return header, 8 + length


def fetch_starts(name: str, snapshot: Path, sizes: Sequence[tuple[RemoteTensor, int]]) -> list[bytes]:
    """Return the first bytes of each tensor. `sizes` pairs each tensor with the number of bytes to read."""
    reads = [partial(_read_range, name, snapshot, tensor.file, tensor.start, size) for tensor, size in sizes]
    with _explained():
        return _in_parallel(reads)


def _read_range(name: str, snapshot: Path, file: str, start: int, size: int) -> bytes:
    """Read a part of a file. A mirror that ignores `Range` sends all of it, of which only the beginning is taken."""
    from huggingface_hub import utils

    url = huggingface_hub.hf_hub_url(name, file, revision=snapshot.name)
    headers = {**utils.build_hf_headers(), "Range": f"bytes={start}-{start + size - 1}"}  # type: ignore[attr-defined]
    with _streamed(url, headers) as (status, pieces):
        skipped = 0 if status == 206 else start
        if skipped > _MOST_READ_BYTES:
            raise ReadError("the Hub's mirror sends only whole files")

        content = bytearray()
        for piece in pieces:
            content += piece
            if len(content) >= skipped + size:
                return bytes(content[skipped : skipped + size])
    raise ReadError(f"the Hub's reply for {file} was cut off")


@contextlib.contextmanager
def _streamed(url: str, headers: dict[str, str]) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Yield a reply's status and its content in pieces. The Hub's client uses requests before 1.0, and httpx since."""
    from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

    session: Any = huggingface_hub.get_session()
    uses_httpx = hasattr(session, "build_request")
    if uses_httpx:
        request = session.stream("GET", url, headers=headers, timeout=ANSWER_SECONDS)
    else:
        request = session.get(url, headers=headers, timeout=ANSWER_SECONDS, stream=True)
    with request as reply:
        hf_raise_for_status(reply)
        yield reply.status_code, reply.iter_bytes() if uses_httpx else reply.iter_content(1 << 16)


def _in_parallel(requests: Sequence[Callable[[], T]]) -> list[T]:
    return in_parallel([partial(within, ANSWER_SECONDS, request) for request in requests], _AT_ONCE, grace=0)


@contextlib.contextmanager
def _explained(if_missing: str = "its repository on the Hub lacks the config file") -> Iterator[None]:
    """Turn any error of the Hub's client into a `ReadError` that names the cause."""
    from huggingface_hub import errors

    try:
        yield
    except ReadError:
        raise
    except errors.GatedRepoError as error:
        raise ReadError("it is gated (accept its licence on the Hub and run `hf auth login`)") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ReadError("the Hub does not show it (if it is private, run `hf auth login`)") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise ReadError("it is not in the Hub cache, and the Hub cannot be reached") from error
    except errors.EntryNotFoundError as error:
        raise ReadError(if_missing) from error
    except DeadlineError as error:
        raise ReadError(f"the Hub gave {error} (HF_HUB_OFFLINE=1 uses only the cache)") from error
    except Exception as error:  # the HTTP library, and so the type of a network error, depends on the client's version
        raise ReadError(f"the request to the Hub failed ({type(error).__name__})") from error
