"""The Hugging Face Hub. Its client sets no total time limit, so each call to it gets a deadline here."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub  # its parts are slow to import, and it imports them on first use

from servable_lora.errors import ReadError
from servable_lora.storage.deadlines import DeadlineError, in_background, in_parallel, within

ANSWER_SECONDS = 20
SLOWEST_BYTES_PER_SECOND = 100_000

_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAY_BE_LARGE = (".safetensors", ".bin", ".pt", ".model", "tokenizer.json", ".index.json")
_AT_ONCE = 8

T = TypeVar("T")


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def cached(name: str, revision: str | None, file: str, cache: Path | None = None) -> Path | None:
    """The repository's snapshot in the cache, if that has `file`."""
    if not is_id(name):
        return None
    try:
        path = huggingface_hub.try_to_load_from_cache(name, file, cache, revision)
    except (OSError, ValueError):
        return None
    return Path(path).parent if isinstance(path, str) else None


def snapshots(name: str, cache: Path | None = None) -> list[Path]:
    """Every commit of the repository that the cache holds any of."""
    from huggingface_hub import constants

    return sorted(Path(cache or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*"))


def fetch(name: str, revision: str | None, file: str) -> Path:
    """Download one file into the cache, and give its snapshot, whose name is the commit."""
    with _explained():
        return _download(name, revision, file).parent


def fetch_present(name: str, snapshot: Path, files: Iterable[str]) -> None:
    """Add those of the files that the repository has. Offline, the cache is taken to hold them all."""
    from huggingface_hub import errors

    for file in files:
        with _explained():
            if is_offline() or huggingface_hub.try_to_load_from_cache(name, file, revision=snapshot.name) is not None:
                continue  # it is there, or known not to exist
            try:
                _download(name, snapshot.name, file)
            except errors.EntryNotFoundError as error:
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if isinstance(error, errors.LocalEntryNotFoundError) and status != 404:  # as a mirror may put it
                    raise


def _download(name: str, revision: str | None, file: str) -> Path:
    size = 0
    if file.endswith(_MAY_BE_LARGE):
        url = huggingface_hub.hf_hub_url(name, file, revision=revision)
        metadata = in_background(partial(huggingface_hub.get_hf_file_metadata, url))
        if within(ANSWER_SECONDS, metadata.exception) is None:  # the download will meet any error again
            size = metadata.result().size or 0
    download = partial(huggingface_hub.hf_hub_download, name, file, revision=revision)
    return Path(within(ANSWER_SECONDS + size / SLOWEST_BYTES_PER_SECOND, download))


class RemoteTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int
    """From the end of the file's header."""


@lru_cache(maxsize=2)  # a commit never changes
def fetch_tensors(name: str, snapshot: Path) -> dict[str, RemoteTensor]:
    """A model's tensors, from the headers of its weights files."""
    fetch_present(name, snapshot, [(index := snapshot / "model.safetensors.index.json").name])
    header = partial(huggingface_hub.parse_safetensors_file_metadata, name, revision=snapshot.name)
    with _explained("the Hub shows shapes only for safetensors weights (get the model with `hf download`)"):
        files = (
            sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if index.exists()
            else ["model.safetensors"]
        )
        return {
            key: RemoteTensor(tensor.dtype, tuple(tensor.shape), file, tensor.data_offsets[0])
            for file, found in zip(files, _in_parallel([partial(header, file) for file in files]), strict=True)
            for key, tensor in found.tensors.items()
        }


def fetch_starts(name: str, snapshot: Path, sizes: Sequence[tuple[RemoteTensor, int]]) -> list[bytes]:
    """The first so many bytes of each of these tensors."""
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    def read(file: str, start: int, size: int) -> bytes:
        url = huggingface_hub.hf_hub_url(name, file, revision=snapshot.name)
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{start + size - 1}"}
        reply = huggingface_hub.get_session().get(url, headers=headers, timeout=ANSWER_SECONDS)
        if reply.status_code != 206 or len(reply.content) != size:
            raise OSError
        return reply.content

    with _explained():
        files = sorted({tensor.file for tensor, _ in sizes})
        lengths = _in_parallel([partial(read, file, 0, 8) for file in files])
        data = {file: 8 + int.from_bytes(raw, "little") for file, raw in zip(files, lengths, strict=True)}
        return _in_parallel([partial(read, t.file, data[t.file] + t.offset, size) for t, size in sizes])


def _in_parallel(requests: Sequence[Callable[[], T]]) -> list[T]:
    return in_parallel([partial(within, ANSWER_SECONDS, request) for request in requests], _AT_ONCE, grace=0)


@contextlib.contextmanager
def _explained(if_missing: str = "its repository on the Hub lacks the config file") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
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
