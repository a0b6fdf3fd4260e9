"""The Hugging Face Hub. Its client is slow to import, so its parts are imported on first use."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub

from servable_lora.errors import ReadError

_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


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
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision)).parent


def fetch_present(name: str, snapshot: Path, files: Iterable[str]) -> None:
    """Add those of the files that the repository has. Offline, the cache is taken to hold them all."""
    from huggingface_hub import errors

    for file in files:
        with _explained():
            if is_offline() or huggingface_hub.try_to_load_from_cache(name, file, revision=snapshot.name) is not None:
                continue  # it is there, or known not to exist
            try:
                huggingface_hub.hf_hub_download(name, file, revision=snapshot.name)
            except errors.EntryNotFoundError as error:
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if isinstance(error, errors.LocalEntryNotFoundError) and status != 404:  # as a mirror may put it
                    raise


def fetch_shapes(name: str, snapshot: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each of a model's tensors, from the headers of its weights files."""
    with _explained():
        files = huggingface_hub.get_safetensors_metadata(name, revision=snapshot.name).files_metadata.values()
    return {key: (t.dtype, tuple(t.shape)) for file in files for key, t in file.tensors.items()}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ReadError("it is gated (accept its licence on the Hub and run `hf auth login`)") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ReadError("the Hub does not show it (if it is private, run `hf auth login`)") from error
    except errors.NotASafetensorsRepoError as error:
        raise ReadError("the Hub shows shapes only for safetensors weights (get it with `hf download`)") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise ReadError("it is not in the Hub cache, and the Hub cannot be reached") from error
    except errors.EntryNotFoundError as error:
        raise ReadError("its repository on the Hub lacks the config file") from error
    except Exception as error:  # the HTTP library, and so the type of a network error, depends on the client's version
        raise ReadError(f"the request to the Hub failed ({type(error).__name__})") from error
