"""Working out a repair. Nothing here writes a file, and tensors are read only as they are needed."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.adapter import INITIAL_COPIES, WEIGHTS_FILES, is_pissa_helper
from servable_lora.artifacts.discovery import locate_last, look
from servable_lora.artifacts.evidence import Repair, RepairKind, find_repair
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.findings import Fix
from servable_lora.artifacts.lora_config import CONFIG_FILE, LoraConfig, changes_base, is_mlx, parse_config
from servable_lora.artifacts.manifest import Manifest
from servable_lora.artifacts.prompt_record import INITIAL_FOLDER
from servable_lora.errors import ReadError, RefusalError
from servable_lora.repair import inits, other_tools, recovery, stack, value_head
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.convert import convert
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge import Merge
from servable_lora.repair.repair_options import RepairOptions
from servable_lora.rules import Check, EngineModel
from servable_lora.rules.check import errors_on_any
from servable_lora.rules.tensor_rules import rank_mismatch
from servable_lora.workflows.measuring import checks_on
from servable_lora.workflows.reading import Reader


def recover(reader: Reader, found: Sequence[Check], options: RepairOptions) -> EditableAdapter:
    """Read the config and the tensors, from the adapter's own files or from those that the options name."""
    facts = found[0].facts
    if facts.adapter.is_unlisted:
        raise RefusalError(f"{facts.adapter.folder_error}.", "Run fix again when the folder can be read.")

    repairs: list[Repair] = []
    config_file = options.config
    if config_file and config_file.is_dir():
        config_file = config_file / CONFIG_FILE
    fields = recovery.read_fields(facts.folder, config_file, repairs)
    from_mlx = is_mlx(fields)
    if from_mlx:
        fields, tensors = other_tools.read_mlx(facts.folder, fields, repairs)
        config = parse_config(fields)
    else:
        config = parse_config(fields)
        tensors = recovery.read_tensors(facts.folder, facts.adapter, options.shards, repairs)

    manifest = look(facts.folder, (), None).manifest
    if manifest:
        _compare_with_manifest(facts, manifest, config, repairs)
    facts = reader.with_base(dataclasses.replace(facts, repairs=()), config, manifest)
    if from_mlx and facts.base and facts.base.tied_embeddings and any("lora_embedding" in key for key in tensors):
        raise RefusalError("mlx-lm applies LoRA on a tied embedding to the head too.", "Merge it with mlx_lm.fuse.")

    adapter = EditableAdapter([check.with_facts(facts) for check in found], fields, tensors, repairs)
    if options.stack:
        earlier = read_earlier(reader, options.stack, [check.engine for check in found])
        stack.join(adapter, earlier, initial_adapter(adapter, options))
    else:
        stack.join(adapter, [], None)
    if value_head.is_needed(adapter):
        value_head.add(adapter, value_head.read(facts.folder))
    return adapter


def _compare_with_manifest(facts: AdapterFacts, manifest: Manifest, config: LoraConfig, repairs: list[Repair]) -> None:
    """Refuse the repair if a file differs from what was saved, unless the repair replaces that file."""
    now = facts.adapter.files
    changed = {name for name in {*now, *manifest.files} if now.get(name) != manifest.files.get(name)}
    if find_repair(repairs, RepairKind.REBUILD):
        changed -= set(WEIGHTS_FILES)
    if find_repair(repairs, RepairKind.GIVEN_CONFIG):
        _compare_given_config(config, manifest)
        changed.discard(CONFIG_FILE)
    if changed:
        raise RefusalError("The files are not those that were saved.", "If you changed them, delete the manifest.")


def _compare_given_config(config: LoraConfig, manifest: Manifest) -> None:
    was_wrong = any(finding.rule == rank_mismatch.name for finding in manifest.findings)
    if manifest.lora is None or was_wrong:
        return
    for name in ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "variants"):
        given = getattr(config, name) or 0
        recorded = getattr(manifest.lora, name) or 0
        if given != recorded:
            raise RefusalError(f"The given config has another {name} than the manifest.", "Pass the run's own.")


def read_earlier(reader: Reader, paths: Sequence[str], engines: Sequence[EngineModel]) -> list[EditableAdapter]:
    """Read the adapters for `--stack` as plain LoRA. One that another of them includes already is left out."""
    found = []
    for path in paths:
        facts = reader.read_one(locate_last(path, or_checkpoint=True))
        found.append(checks_on(facts, engines))

    included: set[str] = set()
    for checks in found:
        training = checks[0].facts.training
        if training:
            included.update(training.merged_adapters)

    wanted = [checks for checks in found if stack.weights_sha256(checks[0]) not in included]
    adapters = [recover(reader, checks, RepairOptions()) for checks in wanted]
    for adapter in adapters:
        convert(adapter, initial_adapter(adapter, RepairOptions()))
    return adapters


def initial_adapter(adapter: EditableAdapter, options: RepairOptions) -> dict[str, LazyArray] | None:
    """Read the adapter from before the first step, if its initialization changed the base weights."""
    initial = options.initial_adapter or _kept_initial_adapter(adapter.facts.folder)
    if initial and changes_base(adapter.check.facts.init):
        return inits.read_initial(initial)
    return None


def _kept_initial_adapter(folder: Path) -> Path | None:
    """Find the initial adapter that the callback, LLaMA-Factory or ms-swift kept in the run's output folder."""
    for run in (folder, folder.absolute().parent):
        ours = run / INITIAL_FOLDER / "default"
        if ours.is_dir():
            return ours
        for name in INITIAL_COPIES:
            if is_pissa_helper(run / name) and (run / name).is_dir():
                return run / name
    return None


def dry_run(reader: Reader, found: Sequence[Check], options: RepairOptions) -> list[Fix]:
    """Return what is left to do after `fix` with these options: one item for each error, or none at all."""
    try:
        adapter = recover(reader, found, options)
        adapter.dry_run = True
        if options.merge:
            Merge(adapter, initial_adapter(adapter, options), options.dtype)
            return []
        convert(adapter, initial_adapter(adapter, options))
        return [error.problem.remedy.fix for error in errors_on_any(adapter.checks)]
    except (RefusalError, ReadError, OSError):
        return [Fix()]
