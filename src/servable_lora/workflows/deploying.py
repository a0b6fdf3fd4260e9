"""`deploy`: give an adapter a name on running servers, on all of them or on none."""

import os
import re
import shlex
from collections.abc import Callable, Sequence

from servable_lora.artifacts.discovery import locate_last
from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.artifacts.report import Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import UsageError
from servable_lora.formats.chat_files import ChatSource, read_chats
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.smoke.settings import check_timeout, check_url
from servable_lora.storage.object_storage import is_url
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.workflows import copies
from servable_lora.workflows.measuring import checks_for
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.replica import Replica
from servable_lora.workflows.required_evidence import required_names
from servable_lora.workflows.rollout import Rollout, RolloutOptions
from servable_lora.workflows.server_paths import ServerPaths


def deploy(
    path: StrPath,
    *,
    to: Sequence[str] | str,
    name: str | None = None,
    server_path: StrPath | None = None,
    base: StrPath | None = None,
    vllm_args: str | None = None,
    copy_to: StrPath | None = None,
    timeout: float = 600,
    trust_remote_code: bool = False,
    progress: NamedProgress | None = None,
    sglang_args: str | None = None,
    chats: ChatSource | None = None,
    require: Sequence[str] | str | None = None,
    on_step: Callable[[str], None] | None = None,
) -> Report:
    """Load an adapter into running servers, compare it with the trained model, and only then give it its name.

    If that fails on any server, or is interrupted, every server answers as it did before.

    Args:
        path: An adapter's folder, Hub id or bucket. A training run's folder stands for its last adapter.
        to: The URL of each replica of vLLM or SGLang. Their key goes in `VLLM_API_KEY`, or in `SGLANG_API_KEY` and
            `SGLANG_ADMIN_API_KEY`.
        name: The `model` with which requests get it. By default, the name of its run's folder.
        server_path: Where the servers see `path`, or `copy_to` if that is given.
        base: As for `verify`.
        vllm_args: The servers' flags, which vLLM does not show.
        copy_to: The folder for the copy that the servers read. By default `_deployed`, beside the run's folder.
        timeout: The seconds that each server gets for each step.
        trust_remote_code: Whether code that comes with the base may run, if the manifest has no probe.
        progress: As for `verify`.
        sglang_args: Flags of SGLang servers. They show those that the rules read by themselves.
        chats: Your own conversations, as for `compare`.
        require: As for `verify`. Without that evidence, the name is not switched.
        on_step: Called with a few words about what is being done, whenever that changes.

    Returns:
        A row for each server. The verdict is `servable` only if `name` now means this adapter on all of them.

    Raises:
        UsageError: An argument is wrong, or the copy cannot be written.
    """
    choices = EngineChoices.of(vllm_args=vllm_args, sglang_args=sglang_args)
    urls = check_destination(to, name=name, server_path=server_path, copy_to=copy_to, timeout=timeout)
    if not os.fspath(path):
        raise UsageError("The path is empty. Pass an adapter's folder or the output folder of a training run.")
    arguments = arguments_to_repeat(base, choices)
    options = RolloutOptions(arguments, trust_remote_code, read_chats(chats), required_names(require), on_step)

    reader = Reader(base, progress)
    location = locate_last(path, or_checkpoint=True)
    (facts,) = reader.read_found(path, [location])
    check = checks_for(facts, choices)[0]
    if facts.is_merged:
        raise UsageError(
            f"{path} is a merged model, which cannot be loaded into a running server. Use `{check.engine.key} serve`."
        )

    folder = facts.folder.resolve()
    name = name or name_by_run(folder)
    own_copy = None
    if copy_to:
        place = expanded(copy_to).resolve()
        paths = ServerPaths.of(place, server_path, place)
    else:
        place = copies.usual_place(folder, inside_run=bool(server_path))
        paths = ServerPaths.of(path, server_path, location.home)
        if server_path:
            own_copy = paths.on_server(folder)

    replicas = [Replica(ServerSession(url, choices, Clock(timeout)), check, name, paths, own_copy) for url in urls]
    rollout = Rollout(replicas, name, place, reader, options)
    rollout.run(location)
    return rollout.report()


def arguments_to_repeat(base: StrPath | None, choices: EngineChoices) -> dict[str, str]:
    """Return the arguments that going back needs too, by their names in Python."""
    arguments = {}
    if base:
        arguments["base"] = str(expanded(base).absolute()) if expanded(base).is_dir() else str(base)
    for option, words in choices.given_flags().items():
        arguments[option.removeprefix("--").replace("-", "_")] = shlex.join(words)
    return arguments


def check_destination(
    to: Sequence[str] | str, *, name: str | None, server_path: StrPath | None, copy_to: StrPath | None, timeout: float
) -> list[str]:
    """Check the arguments that say where to deploy, and return the URLs."""
    if isinstance(to, list | tuple):
        urls = [str(url) for url in to]
    else:
        urls = [str(to)]
    if not urls:
        raise UsageError("Name at least one server to deploy to.")
    for url in urls:
        check_url(url)

    if name is not None and not _is_valid_name(name):
        raise UsageError(f"{name!r} cannot be an adapter's name. Use up to 64 letters, digits and ._-/:@+ characters.")
    if server_path is not None and not str(server_path).startswith("/"):
        raise UsageError(f"The server's path is {server_path!r}. It must be absolute, such as /adapters/pirate.")
    if not isinstance(copy_to, str | os.PathLike | None) or is_url(copy_to):
        raise UsageError(f"The copy cannot go to {copy_to!r}. Servers load adapters only from folders.")
    check_timeout(timeout)

    plain_urls = [url.rstrip("/").removesuffix("/v1") for url in urls]
    return list(dict.fromkeys(plain_urls))


def _is_valid_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w.:@/+-]{0,63}", name) is not None
