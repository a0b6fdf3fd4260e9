"""Are the files there, whole, and the ones that were verified?"""

from collections.abc import Iterator

from servable_lora.errors import UncheckedError
from servable_lora.model.adapter import SAFETENSORS_FILE
from servable_lora.model.config import CONFIG_FILE, NotLoraError
from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem

rules = Family()


def recover_weights(case: Case) -> str:
    """The remedy for weights that a sharded save lost."""
    shards = [name for name in case.adapter.neighbours if name.startswith(("global_step", "pytorch_model_fsdp_"))]
    if not shards:
        return "`servable-lora fix --shards CHECKPOINT` rebuilds the weights from this step's DeepSpeed or FSDP files."
    config = "" if CONFIG_FILE in case.adapter.neighbours else " --config FILE"
    return f"The weights are still in {shards[-1]}/: `servable-lora fix{config}` rebuilds them."


@rules.rule("unchecked")
def unread_folder(case: Case) -> Iterator[Problem]:
    """A folder of the run may not be opened, is a link to nothing, or is still being written."""
    if reason := case.adapter.folder_error:
        yield Problem(f"{reason}, so it was not checked.", "Verify it again when it can be read, or remove it.")


@rules.rule("error", irreparable=True)
def not_lora(case: Case) -> Iterator[Problem]:
    """The adapter is of another PEFT method, such as IA3, or another library, such as MLX. vLLM serves PEFT's LoRA."""
    if isinstance(error := case.adapter.errors.get(CONFIG_FILE), NotLoraError):
        yield Problem(
            f"{error}, and vLLM serves only PEFT's LoRA.",
            "Train with PEFT's LoraConfig, or merge it with the library that made it and serve the result.",
        )


@rules.rule("error", unless=["not-lora"])
def misnamed_weights(case: Case) -> Iterator[Problem]:
    """LoRA tensors are in a file that vLLM does not look for: a whole model's, a shard, or a renamed one."""
    if (stray := case.adapter.stray) is None:
        return
    if stray.with_base:
        yield Problem(
            f"{stray.file} holds a whole model with its LoRA layers unmerged. vLLM loads it neither as a model nor "
            "as an adapter.",
            "Save the PeftModel itself with save_pretrained(), or call merge_and_unload() before saving.",
        )
    else:
        yield Problem(
            f"The LoRA tensors are in {stray.file}. vLLM looks for them only in one file, named adapter_model, and "
            "fails with a KeyError if it takes the folder for a model.",
            "`servable-lora fix` writes them as an adapter.",
        )


@rules.rule("error", unless=["misnamed-weights", "unread-folder"])
def no_adapter(case: Case) -> Iterator[Problem]:
    """The folder holds neither an adapter's config nor its weights."""
    names = case.adapter.neighbours
    if CONFIG_FILE in names or case.adapter.weights_file or case.is_merged:
        return
    if "config.json" in names:
        yield Problem(
            "This is a whole or merged model, not an adapter.", "Serve it as the model itself, without --enable-lora."
        )
    elif "trainer_state.json" in names:
        yield Problem("This checkpoint was saved without an adapter.", recover_weights(case))
    else:
        yield Problem(
            "There is no adapter or checkpoint in this folder.",
            f"Give the folder that holds {CONFIG_FILE}, or a training run's output folder.",
        )


@rules.rule("error", unless=["no-adapter", "not-lora", "misnamed-weights", "unread-folder"])
def missing_file(case: Case) -> Iterator[Problem]:
    """vLLM needs both `adapter_config.json` and a weights file, and rejects a folder that lacks either."""
    if case.is_merged:
        return
    if CONFIG_FILE not in case.adapter.neighbours:
        yield Problem(f"{CONFIG_FILE} is missing.", "Copy it from another checkpoint of the same run.")
    if case.adapter.weights_file is None:
        yield Problem(f"{SAFETENSORS_FILE} is missing.", f"Copy the folder again. {recover_weights(case)}")


@rules.rule("error")
def unreadable_file(case: Case) -> Iterator[Problem]:
    """A file is truncated, malformed or out of reach, or the config lacks a field that vLLM requires."""
    for error in case.adapter.errors.values():
        if not isinstance(error, NotLoraError | UncheckedError):
            yield Problem(f"{error}. vLLM cannot load it.", "Mend the file, or copy it again from where it was saved.")


@rules.rule("unchecked")
def unchecked_file(case: Case) -> Iterator[Problem]:
    """A file is past one of the limits in docs/security.md, or is a pickle with more in it than plain tensors."""
    for error in case.adapter.errors.values():
        if isinstance(error, UncheckedError):
            yield Problem(f"{error}, so it was not checked.", "Save the adapter again with PEFT's save_pretrained().")


@rules.rule("error", unless=["not-lora"])
def no_tensors(case: Case) -> Iterator[Problem]:
    """The weights file is valid but holds no tensors.

    transformers 4 writes this 40-byte file under ZeRO-3 when `stage3_gather_16bit_weights_on_model_save` is off.
    """
    if case.adapter.tensors == {}:
        yield Problem(
            "The weights file holds no tensors, as after a ZeRO-3 save that gathered nothing. vLLM rejects it.",
            recover_weights(case),
        )


@rules.rule("error", unless=["no-adapter", "missing-file", "unreadable-file", "unchecked-file", "misnamed-weights"])
def manifest_mismatch(case: Case) -> Iterator[Problem]:
    """A file that vLLM reads is not the one that the manifest recorded, so this is not the adapter that was saved."""
    recorded, found = case.recorded_files, case.adapter.files
    if recorded is None:
        return
    groups = {
        "changed": [name for name in found if name in recorded and found[name] != recorded[name]],
        "missing": [name for name in recorded if name not in found],
        "extra": [name for name in found if name not in recorded],
    }
    if differences := [f"{kind}: {', '.join(names)}" for kind, names in groups.items() if names]:
        yield Problem(
            f"The files differ from the manifest ({'; '.join(differences)}).",
            "Copy the folder again. If you changed it on purpose, delete servable_manifest.json.",
        )


@rules.rule("unchecked")
def unreadable_manifest(case: Case) -> Iterator[Problem]:
    """The manifest is damaged or comes from a later release, so the files cannot be compared with it."""
    if case.manifest_error:
        yield Problem(f"{case.manifest_error}.", "Copy it again, or delete it to have the files judged on their own.")
