"""Are the files there, complete, and the same ones that were verified?"""

from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.artifacts.lora_config import CONFIG_FILE, MlxError, NotLoraError
from servable_lora.errors import SystemReadError, UncheckedError
from servable_lora.formats.small_files import ByteOrderMarkError
from servable_lora.rules import (
    MERGE,
    Check,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
)
from servable_lora.text import as_argument, shell_command

rules = RuleGroup("Files", Topic.FILES, needs_config=False)


def recover_weights(check: Check, otherwise: str = "") -> Remedy:
    """Return the remedy for weights that were lost when a sharded model was saved."""
    names = check.adapter.file_names
    shards = [name for name in names if name.startswith(("global_step", "pytorch_model_fsdp_"))]
    if shards:
        advice = f"The shards are in {shards[-1]}/."
    else:
        advice = "Pass the checkpoint-N folder of the same training step with --shards."

    if CONFIG_FILE not in names:
        advice += f" Pass the run's {CONFIG_FILE} with --config."
    return Remedy(f"{advice} {otherwise}".strip(), Fix(Conversion.REBUILD))


@rules.rule("error")
def repair_refused(check: Check) -> Problems:
    """The files do not determine the trained model, so a repair would have been a guess and was not made."""
    if check.evidence.refusal:
        yield Problem(check.evidence.refusal.detail, Remedy(check.evidence.refusal.remedy))


@rules.rule("unchecked")
def unread_folder(check: Check) -> Problems:
    """A folder of the run cannot be opened, is a broken link, or is still being written."""
    reason = check.adapter.folder_error
    if reason:
        yield Problem(f"{reason}, so it was not checked.", Remedy("Verify it again when it can be read, or remove it."))


@rules.rule("error", stops_preflight=True)
def not_lora(check: Check) -> Problems:
    """The adapter uses another PEFT method, such as IA3, or comes from another library, such as MLX."""
    error = check.adapter.errors.get(CONFIG_FILE)
    if not isinstance(error, NotLoraError):
        return

    if isinstance(error, MlxError):
        remedy = Remedy(fix=Fix(Conversion.FROM_MLX))
    else:
        remedy = Remedy("Train with PEFT's LoraConfig, or merge it with the library that made it and serve that.")
    yield Problem(f"{error}, and {check.engine.name} serves only PEFT LoRA adapters.", remedy)


@rules.per_engine("error", unless=["not-lora"])
def misnamed_weights() -> None:
    """The LoRA weights are in another file than `adapter_model`: a full model's, a shard, or a renamed one."""


@rules.rule("error", unless=["misnamed-weights", "unread-folder", "not-lora"])
def no_adapter(check: Check) -> Problems:
    """The folder holds neither an adapter's config nor its weights."""
    names = check.adapter.file_names
    if CONFIG_FILE in names or check.adapter.weights_file or check.facts.is_merged:
        return

    if "config.json" in names:
        yield Problem(
            "This is a full or merged model, so it cannot be loaded as an adapter.",
            Remedy(f"If it is the trained model, serve it without --enable-lora: {_serve_whole(check)}"),
        )
    elif "trainer_state.json" in names:
        yield Problem("This checkpoint was saved without an adapter, so there is none to load.", recover_weights(check))
    else:
        yield Problem(
            "There is no adapter or checkpoint in this folder.",
            Remedy(f"Pass the folder that holds {CONFIG_FILE}, or the output folder of a training run."),
        )


def _serve_whole(check: Check) -> str:
    return shell_command([check.engine.key, "serve", as_argument(check.folder)])


@rules.rule("note")
def whole_model(check: Check) -> Problems:
    """The folder holds a whole model from `llamafactory-cli export`. It is served as a model, and needs no LoRA.

    Nothing in it shows what was merged, so its weights and its chat template are not compared with training's.
    """
    if check.facts.is_export:
        yield Problem(
            "This is a whole model, and not an adapter. It was not compared with the trained one.",
            Remedy(f"Serve it without --enable-lora: {_serve_whole(check)}"),
        )


@rules.rule("warning")
def unmerged_model(check: Check) -> Problems:
    """verl's model merger writes the base model, and puts the adapter into `lora_adapter/`. It does not merge them."""
    if check.facts.inside_model:
        yield Problem(
            "The model in the folder around this adapter is the base model, and not the trained one.",
            Remedy("Serve that folder only together with the adapter.", MERGE),
        )


@rules.rule("error", unless=["no-adapter", "not-lora", "misnamed-weights", "unread-folder"])
def missing_file(check: Check) -> Problems:
    """The server needs both `adapter_config.json` and a weights file, and rejects a folder that lacks either."""
    if check.facts.is_merged:
        return

    missing = f"is missing, so {check.engine.name} rejects the adapter."
    if CONFIG_FILE not in check.adapter.file_names:
        yield Problem(f"{CONFIG_FILE} {missing}", Remedy("Copy it from another checkpoint of the same run."))
    if check.adapter.weights_file is None:
        yield Problem(f"{SAFETENSORS_FILE} {missing}", recover_weights(check, "If this is a copy, copy it again."))


@rules.rule("error")
def unreadable_file(check: Check) -> Problems:
    """A file is truncated, malformed or cannot be opened, or the config lacks a field that the server requires."""
    for error in check.adapter.errors.values():
        if isinstance(error, NotLoraError | UncheckedError):
            continue

        conversion = Conversion.REWRITE_FILES if isinstance(error, ByteOrderMarkError) else None
        yield Problem(
            f"{error}. {check.engine.name} cannot load it.",
            Remedy("Correct the file, or copy it again from where it was saved.", Fix(conversion)),
        )


@rules.rule("unchecked")
def unchecked_file(check: Check) -> Problems:
    """A file is past one of the limits in docs/security.md, or is a pickle with more in it than plain tensors.

    It is also reported when the storage or the operating system fails while the file is read.
    """
    for error in check.adapter.errors.values():
        if not isinstance(error, UncheckedError):
            continue

        if isinstance(error, SystemReadError):
            advice = "Check the storage, and verify it again."
        else:
            advice = "Save the adapter again with PEFT's save_pretrained()."
        yield Problem(f"{error}, so it was not checked.", Remedy(advice))


@rules.rule("error", unless=["not-lora"])
def no_tensors(check: Check) -> Problems:
    """The weights file is valid but holds no tensors.

    transformers 4 writes this 40-byte file under ZeRO-3 when `stage3_gather_16bit_weights_on_model_save` is off.
    """
    if check.adapter.tensors == {}:
        yield Problem(
            "The weights file holds no tensors, as happens when a ZeRO-3 save does not gather the weights.",
            recover_weights(check),
            effect=f"{check.engine.name} rejects the adapter.",
        )


@rules.rule("error", unless=["no-adapter", "missing-file", "unreadable-file", "unchecked-file", "misnamed-weights"])
def manifest_mismatch(check: Check) -> Problems:
    """A file that the server reads differs from its hash in the manifest, so this is not the adapter that was saved."""
    recorded = check.facts.recorded_files
    present = check.adapter.files
    if recorded is None or check.adapter.is_unlisted:
        return

    groups = {
        "changed": [name for name in present if name in recorded and present[name] != recorded[name]],
        "missing": [name for name in recorded if name not in present],
        "extra": [name for name in present if name not in recorded],
    }
    differences = [f"{kind}: {', '.join(names)}" for kind, names in groups.items() if names]
    if differences:
        yield Problem(
            f"The files differ from the manifest ({'; '.join(differences)}), so {check.engine.name} would not "
            "serve what was saved.",
            Remedy("Copy the folder again. If you changed it on purpose, delete servable_manifest.json."),
        )


@rules.rule("note")
def private_file(check: Check) -> Problems:
    """Only its owner may read a file. Recent versions of safetensors write weights so, whatever the umask is."""
    names = check.adapter.private_files
    if names:
        yield Problem(
            f"Only the owner may read {', '.join(names)}. If {check.engine.name} runs as another user, it cannot "
            "load the adapter.",
            Remedy("In that case, open the adapter's folder to others with `chmod -R a+rX`."),
        )


@rules.rule("unchecked")
def unreadable_manifest(check: Check) -> Problems:
    """The manifest is damaged or comes from a later release, so the files cannot be compared with it."""
    if check.facts.manifest_error:
        yield Problem(
            f"{check.facts.manifest_error}, so the files were not compared with it.",
            Remedy("Copy it again, or delete it to check the files without it."),
        )
