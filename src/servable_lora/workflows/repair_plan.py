"""Working out a repair. Nothing here writes a file, and tensors are read only as they are needed."""

from pathlib import Path

from servable_lora.artifacts.adapter import PISSA_HELPERS
from servable_lora.artifacts.discovery import look
from servable_lora.artifacts.evidence import Repair
from servable_lora.artifacts.findings import Fix
from servable_lora.artifacts.lora_config import CONFIG_FILE, changes_base, parse_config
from servable_lora.artifacts.prompt_record import INITIAL_FOLDER
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError, RefusalError
from servable_lora.repair import inits, recovery
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.convert import convert
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge import Merge
from servable_lora.rules.file_rules import manifest_mismatch
from servable_lora.rules.judging import errors_of
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.repair_command import RepairOptions


def recover(reader: Reader, found: Check, options: RepairOptions) -> EditableAdapter:
    """The config and the tensors, from the adapter's own files or from those that the options name."""
    repairs: list[Repair] = []
    config_file = options.config / CONFIG_FILE if options.config and options.config.is_dir() else options.config
    fields = recovery.read_fields(found.folder, config_file, repairs)
    config = parse_config(fields)
    tensors = recovery.read_tensors(found.folder, found.adapter, options.shards, repairs)
    changed = any(each.rule is manifest_mismatch for each in errors_of(found))
    if changed and not {repair.name for repair in repairs} & {"rebuild", "given-config"}:
        raise RefusalError("The files are not those that were saved.", "If you changed them, delete the manifest.")
    source = reader.with_base(found.updated(repairs=()), config, look(found.folder, (), None).manifest)
    return EditableAdapter(source, fields, tensors, repairs)


def initial_adapter(adapter: EditableAdapter, options: RepairOptions) -> dict[str, LazyArray] | None:
    """The one given, or the one that the callback or LLaMA-Factory kept in the run's output folder."""
    folder, names = adapter.source.folder, (f"{INITIAL_FOLDER}/default", PISSA_HELPERS[0])
    kept = (run / name for run in (folder, folder.absolute().parent) for name in names)
    initial = options.initial_adapter or next(filter(Path.is_dir, kept), None)
    return inits.read_initial(initial) if initial and changes_base(adapter.check.init) else None


def dry_run(reader: Reader, found: Check, options: RepairOptions) -> list[Fix]:
    """What is left to do after `fix` with these options: one item for each error. Empty if it would succeed."""
    try:
        adapter = recover(reader, found, options)
        adapter.dry_run = True
        (Merge if options.merge else convert)(adapter, initial_adapter(adapter, options))
        return [] if options.merge else [each.problem.remedy.fix for each in errors_of(adapter.check)]
    except (RefusalError, ReadError, OSError):
        return [Fix()]
