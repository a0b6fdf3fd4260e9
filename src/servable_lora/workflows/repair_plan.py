"""Working out a repair. Nothing here writes a file, and tensors are read only as they are needed."""

from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.adapter import INITIAL_COPIES, WEIGHTS_FILES, is_pissa_helper
from servable_lora.artifacts.discovery import locate_last, look
from servable_lora.artifacts.evidence import Repair
from servable_lora.artifacts.findings import Fix
from servable_lora.artifacts.lora_config import CONFIG_FILE, LoraConfig, changes_base, is_mlx, parse_config
from servable_lora.artifacts.manifest import Manifest
from servable_lora.artifacts.prompt_record import INITIAL_FOLDER
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError, RefusalError
from servable_lora.repair import inits, other_tools, recovery, stack, value_head
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.convert import convert
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge import Merge
from servable_lora.rules.judging import errors_on_any
from servable_lora.rules.tensor_rules import rank_mismatch
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.repair_command import RepairOptions


def recover(reader: Reader, found: Check, options: RepairOptions) -> EditableAdapter:
    """The config and the tensors, from the adapter's own files or from those that the options name."""
    if found.adapter.is_unlisted:
        raise RefusalError(f"{found.adapter.folder_error}.", "Run fix again when the folder can be read.")
    repairs: list[Repair] = []
    config_file = options.config / CONFIG_FILE if options.config and options.config.is_dir() else options.config
    fields = recovery.read_fields(found.folder, config_file, repairs)
    if from_mlx := is_mlx(fields):
        fields, tensors = other_tools.read_mlx(found.folder, fields, repairs)
        config = parse_config(fields)
    else:
        config = parse_config(fields)
        tensors = recovery.read_tensors(found.folder, found.adapter, options.shards, repairs)
    if manifest := look(found.folder, (), None).manifest:
        _compare_with_manifest(found, manifest, config, {repair.name for repair in repairs})
    source = reader.with_base(found.updated(repairs=()), config, manifest)
    if from_mlx and source.base and source.base.tied_embeddings and any("lora_embedding" in key for key in tensors):
        raise RefusalError("mlx-lm applies LoRA on a tied embedding to the head too.", "Merge it with mlx_lm.fuse.")
    adapter = EditableAdapter(source, fields, tensors, repairs)
    stack.join(
        adapter, read_earlier(reader, options.stack), initial_adapter(adapter, options) if options.stack else None
    )
    if value_head.is_needed(adapter):
        value_head.add(adapter, value_head.read(found.folder))
    return adapter


def _compare_with_manifest(found: Check, manifest: Manifest, config: LoraConfig, repairs: set[str]) -> None:
    """Only what this repair replaces may differ from what was saved."""
    now, then = found.adapter.files, manifest.files
    changed = {name for name in {*now, *then} if now.get(name) != then.get(name)}
    changed -= {*WEIGHTS_FILES} if "rebuild" in repairs else set()
    if "given-config" in repairs and manifest.lora and all(f.rule != rank_mismatch.name for f in manifest.findings):
        fields = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "variants")
        if other := [name for name in fields if (getattr(config, name) or 0) != (getattr(manifest.lora, name) or 0)]:
            raise RefusalError(f"The given config has another {other[0]} than the manifest.", "Pass the run's own.")
    if changed - ({CONFIG_FILE} if "given-config" in repairs else set()):
        raise RefusalError("The files are not those that were saved.", "If you changed them, delete the manifest.")


def read_earlier(reader: Reader, paths: Sequence[str]) -> list[EditableAdapter]:
    """The adapters for `--stack`, as plain LoRA. One that another of them includes already is left out."""
    found = [reader.read_one(locate_last(path, or_checkpoint=True)) for path in paths]
    included = {sha256 for check in found if check.training for sha256 in check.training.merged_adapters}
    adapters = [
        recover(reader, check, RepairOptions()) for check in found if stack.weights_sha256(check) not in included
    ]
    for adapter in adapters:
        convert(adapter, initial_adapter(adapter, RepairOptions()))
    return adapters


def initial_adapter(adapter: EditableAdapter, options: RepairOptions) -> dict[str, LazyArray] | None:
    """The one given, or the one that the callback, LLaMA-Factory or ms-swift kept in the run's output folder."""
    folder, names = adapter.source.folder, (f"{INITIAL_FOLDER}/default", *INITIAL_COPIES)
    places = (run / name for run in (folder, folder.absolute().parent) for name in names)
    kept = (place for place in places if place.name == "default" or is_pissa_helper(place))
    initial = options.initial_adapter or next(filter(Path.is_dir, kept), None)
    return inits.read_initial(initial) if initial and changes_base(adapter.check.init) else None


def dry_run(reader: Reader, found: Check, options: RepairOptions) -> list[Fix]:
    """What is left to do after `fix` with these options: one item for each error. Empty if it would succeed."""
    try:
        adapter = recover(reader, found, options)
        adapter.dry_run = True
        if options.merge:
            Merge(adapter, initial_adapter(adapter, options), options.dtype)
            return []
        convert(adapter, initial_adapter(adapter, options))
        return [each.problem.remedy.fix for each in errors_on_any(adapter.check)]
    except (RefusalError, ReadError, OSError):
        return [Fix()]
