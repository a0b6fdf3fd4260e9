"""The problems that a command has seen for itself, most of them on a running server."""

from collections.abc import Sequence

from servable_lora.rules import EngineModel, Problem, Remedy, RuleGroup, Topic
from servable_lora.text import some

rules = RuleGroup("Deployments and audits", Topic.MEASUREMENTS, needs_config=False)


@rules.observed("unchecked")
def server_failed(detail: str, remedy: str) -> Problem:
    """A server did not answer, or refused a request for a reason that is not the adapter's fault."""
    return Problem(detail, Remedy(remedy))


@rules.observed("error")
def not_switched(name: str) -> Problem:
    """The server accepted the adapter under its name, but that name does not answer with the adapter."""
    return Problem(
        f"After the switch, {name} does not answer as the adapter did under its versioned name.",
        Remedy("Check that nothing else is loading adapters under that name, and deploy again."),
    )


@rules.observed("error")
def not_restored(name: str, reason: str) -> Problem:
    """A deployment failed, and this server could not be brought back to how it was before."""
    return Problem(
        f"The deployment could not be undone here, so {name} may answer with the new adapter. {reason}",
        Remedy("Look at the server with `servable-lora audit`, and deploy the adapter that it should serve."),
    )


@rules.observed("unchecked")
def several_replicas(evidence: str) -> Problem:
    """Several vLLM processes stand behind one URL, or not all of them were named. A load reaches only one of them.

    This shows in the flags, in the host's addresses, in `/metrics`, or in a model list that changes between requests.
    A load balancer that sends all of one client's requests to one replica cannot be detected.
    """
    return Problem(
        f"There are replicas that cannot be checked through this URL: {evidence}.",
        Remedy("Give the URL of each replica itself, with one --to for each."),
    )


@rules.observed("unchecked")
def missing_folder(name: str, path: str) -> Problem:
    """The folder of an adapter that the server has loaded is gone.

    vLLM reads it again after evicting the adapter, and stops if it cannot. Any load can cause that eviction.
    """
    return Problem(
        f"The server has loaded {name} from {path}, which is gone. A request for it could end the server.",
        Remedy(f"Put that folder back, or unload {name} with the server's unload_lora_adapter route."),
    )


@rules.observed("unchecked")
def unsafe_switch(name: str, versioned_name: str, reason: str) -> Problem:
    """This version of vLLM cannot give a name to another adapter safely, so the adapter keeps its versioned name.

    Before 0.31, the prefix cache knows an adapter only by its name, and would go on answering with the old weights.
    Before 0.15, a name can be reused only after unloading it, and requests fail in between.
    """
    return Problem(
        f"The adapter is served as {versioned_name}, and {name} is unchanged: {reason}.",
        Remedy(f"Let your clients ask for {versioned_name}, or upgrade the server."),
    )


@rules.observed("unchecked")
def unknown_server_flags(engine: EngineModel, flags: Sequence[str]) -> Problem:
    """The adapter needs a flag, and no request showed whether the server has it. vLLM does not list its flags."""
    return Problem(
        f"The adapter needs {some(flags)}, and it is not known whether the server was started with that.",
        Remedy(f"Pass the server's flags with --{engine.key}-args."),
    )


@rules.observed("unchecked")
def unconfirmed_base(engine: EngineModel, gap: float) -> Problem:
    """The server's base model differs from training's by more than is usual for rounding, and parity is not clear."""
    return Problem(
        f"Without an adapter, the server differs from training's base model by {gap:.2g}. It may have other weights.",
        Remedy(
            "Serve the model and the revision that were trained on. "
            f"If it is quantized, pass --{engine.key}-args or --base."
        ),
    )


@rules.observed("unchecked")
def files_not_found(engine: EngineModel, path: str) -> Problem:
    """The files of an adapter that the server lists are not on this machine, so it was neither checked nor asked."""
    return Problem(
        f"The server has loaded it from {path}, and no adapter was found there.",
        Remedy(
            "Pass the folder that holds the adapters on this machine with --adapters. "
            f"If the files were deleted, put them back: {engine.name} stops when it cannot read them again."
        ),
    )


@rules.observed("unchecked")
def not_asked(engine: str) -> Problem:
    """It is not known that the adapter fits this model in SGLang, which ends at the first request if it does not."""
    return Problem(
        f"No request was sent for it, because one for an adapter that does not fit ends {engine}.",
        Remedy("Try it with `servable-lora verify --smoke engine`. If that passes, load it into the server yourself."),
    )


@rules.observed("warning")
def name_not_retired(model: str) -> Problem:
    """A first deployment under this name was undone. SGLang remembers every name until it is restarted."""
    return Problem(
        f"The adapter was unloaded, but a request for {model} would load it again.",
        Remedy("Deploy the adapter that the name should mean, or restart the server."),
    )


@rules.observed("unchecked")
def nothing_served() -> Problem:
    """The server lists no adapter."""
    return Problem("The server lists no adapter.", Remedy("Load one with `servable-lora deploy`."))


@rules.observed("unchecked")
def uncompared_copy(path: str) -> Problem:
    """The server has its own copy of the adapter, and without parity nothing shows that it holds the same weights."""
    return Problem(
        f"Nothing shows that {path} on the server holds this adapter.",
        Remedy("Deploy from a folder that the server shares, with --copy-to."),
    )


@rules.observed("warning")
def server_copy(path: str) -> Problem:
    """The server cannot see the copy that `deploy` has made, so it was given the folder named by `--server-path`."""
    return Problem(
        f"The server reads {path}, which is not a copy that deploy has made.",
        Remedy("Never change or delete that folder while it is served. Put the next adapter into a new one."),
    )


@rules.observed("warning")
def overwritten_folder(name: str, path: str) -> Problem:
    """The name is served from the very folder that is being deployed, so there is no earlier adapter to go back to."""
    return Problem(
        f"The server has loaded {name} from {path} itself. If that has been saved again since, the earlier weights are "
        "lost at the next load, even if the deployment fails.",
        Remedy("After a deployment the server reads a copy, and the folder can safely be saved again."),
    )


@rules.observed("warning")
def no_way_back(name: str, path: str, reason: str) -> Problem:
    """The weights that were live could not be kept, so no command goes back to them."""
    return Problem(
        f"No command goes back to the earlier {name}. The server had loaded it from {path}, and {reason}.",
        Remedy("If you have those weights elsewhere, go back by deploying them."),
    )


@rules.observed("note")
def saved_since_start() -> Problem:
    """The adapter's folder is not one that never changes, and was written after the server started.

    If that was also after the load, the prefix cache may mix two adapters. No request of `audit` can show that.
    """
    return Problem(
        "Its weights were saved after the server started. If they replaced loaded ones, cached prompts may mix both.",
        Remedy("Load adapters with `servable-lora deploy`, which gives the server a copy that never changes."),
    )


@rules.observed("warning")
def slow_after_switch(engine: EngineModel, name: str, versioned_name: str | None) -> Problem:
    """After a switch, vLLM before 0.33 reads the adapter from disk for every generated token, until it is restarted."""
    advice = f"{engine.name} {engine.under_load.slow_after_switch} corrects this."
    if versioned_name:
        advice = f"Requests for {versioned_name} run at full speed. {advice}"

    return Problem(
        f"Until it is restarted, this version of {engine.name} reads the adapter's files again for every token of "
        f"{name}.",
        Remedy(advice),
    )


@rules.observed("warning")
def earlier_requests(reason: str) -> Problem:
    """Requests from before the switch may still have been running when it was completed.

    Such a request can make vLLM read the old adapter again.
    """
    return Problem(
        f"It is not known that all requests from before the switch have ended: {reason}.",
        Remedy("Run `servable-lora audit` when they have."),
    )


@rules.observed("note")
def base_model_asked(name: str, adapters: Sequence[str]) -> Problem:
    """`compare` was given the name of the server's base model, and a request with that name gets no adapter."""
    return Problem(
        f"{name} is the server's base model.", Remedy(f"Ask for one of its adapters instead: {some(adapters)}.")
    )


@rules.observed("warning")
def other_request_name(name: str, model: str) -> Problem:
    """SGLang lists an adapter by its name, but answers a request for that name with the base model."""
    return Problem(
        f'The adapter was compared as {model}. A request with "model": "{name}" gets the base model, with no error.',
        Remedy(f"Let your clients ask for {model}."),
    )


@rules.observed("unchecked")
def missing_evidence(names: Sequence[str]) -> Problem:
    """`--require` names evidence that this adapter's verdict does not have, as when its manifest was deleted."""
    return Problem(
        f"This was required, and was not compared: {', '.join(names)}.",
        Remedy(
            "Most of it needs the manifest that the callback writes, and the base model's files. The served output "
            "needs a test on a server."
        ),
    )


@rules.observed("unchecked")
def nothing_to_go_back_to(name: str, reason: str) -> Problem:
    """`rollback` has found no earlier adapter for this name, and has changed nothing."""
    return Problem(
        f"{name} was not rolled back: {reason}.",
        Remedy(
            "If the server has mounted the copies elsewhere, pass --copy-to and --server-path as for `deploy`. "
            "Otherwise deploy the adapter that the name should mean."
        ),
    )


@rules.observed("note")
def not_deployed() -> Problem:
    """The deployment failed on another server, so this one answers as it did before."""
    return Problem("The deployment failed on another server, so this one is as it was.", Remedy())
