"""Finding a base model: a folder, the Hub cache, or the Hub's metadata. Its weights are never downloaded."""

import contextlib
import os
import re
from pathlib import Path

from servable_lora.errors import ReadError
from servable_lora.model.base import BaseModel, describe, read_folder

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def local_folder(name: str, revision: str | None) -> Path | None:
    """Where this machine keeps the model: the folder `name`, or its snapshot in the Hub cache."""
    if os.path.isdir(name):  # noqa: PTH112 - unlike `Path.is_dir`, it is False for a path that may not be entered
        return Path(name)
    if not _HUB_ID.fullmatch(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def read_local(name: str, revision: str | None) -> BaseModel | None:
    folder = local_folder(name, revision)
    if folder is None:
        return None
    if folder == Path(name):
        return read_folder(folder, str(folder.absolute()))
    return read_folder(folder, name, revision=folder.name)


def read_remote(name: str, revision: str | None) -> BaseModel:
    if not _HUB_ID.fullmatch(name):
        raise ReadError("there is no such folder on this machine")
    from huggingface_hub import errors, get_safetensors_metadata, hf_hub_download

    try:
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        commit = folder.name
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(name, "tokenizer_config.json", revision=commit)
        files = get_safetensors_metadata(name, revision=commit).files_metadata
    except errors.GatedRepoError as error:
        raise ReadError("it is gated (accept its licence on the Hub and run `hf auth login`)") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ReadError("it is not a folder, and the Hub does not show that repository or revision") from error
    except errors.NotASafetensorsRepoError as error:
        raise ReadError("its weights are not in safetensors format") from error
    except Exception as error:  # the HTTP library, and so the type of a network error, depends on the client's version
        raise ReadError(f"it is not a folder, and the Hub did not give it ({type(error).__name__})") from error
    shapes = ((key, tuple(tensor.shape)) for file in files.values() for key, tensor in file.tensors.items())
    return describe(folder, name, commit, shapes)


def find_base(name: str, revision: str | None, recorded: BaseModel | None) -> BaseModel:
    """The model as this machine has it, else as a manifest recorded it, else as the Hub describes it."""
    local = read_local(name, revision)
    if local and local.modules and (recorded is None or None not in local.modules.values()):
        return local
    if recorded:
        return recorded
    if local and local.revision is None:
        raise ReadError("its folder does not hold a whole model in safetensors format")
    return read_remote(name, revision)
