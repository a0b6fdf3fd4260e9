"""`fix`: from a broken adapter to a new folder that is servable."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts import model_config
from servable_lora.artifacts.adapter import WEIGHTS_FILES, Adapter, read_back
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import weights_files
from servable_lora.artifacts.copying import copy_files
from servable_lora.artifacts.discovery import Location, locate_last, state_of
from servable_lora.artifacts.evidence import RepairKind, find_repair
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.folder_names import guarding_paths
from servable_lora.artifacts.manifest import PUBLISHED_LAST, write_manifest
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.artifacts.report import Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import ReadError, RefusalError, UsageError
from servable_lora.formats import tokenizer_files
from servable_lora.formats.scanning import digest
from servable_lora.formats.small_files import read_object
from servable_lora.repair.convert import convert
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge import Merge
from servable_lora.repair.repair_options import RepairOptions
from servable_lora.repair.rounding import DTYPES
from servable_lora.rules import Check
from servable_lora.rules.check import errors_on_any
from servable_lora.storage import temporary
from servable_lora.storage.object_storage import Bucket, is_url
from servable_lora.storage.paths import StrPath, as_names, expanded
from servable_lora.storage.permissions import no_more_open_than
from servable_lora.storage.store import LocalStore, is_empty
from servable_lora.text import choices_hint
from servable_lora.workflows.measuring import checks_for, measure
from servable_lora.workflows.prompts import has_other_prompt_files
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.repair_plan import initial_adapter, recover
from servable_lora.workflows.reporting import manifest_of, report_of


def fix(
    path: StrPath,
    *,
    out: StrPath,
    base: StrPath | None = None,
    vllm: str | None = None,
    vllm_args: str | None = None,
    merge: bool = False,
    shards: StrPath | None = None,
    config: StrPath | None = None,
    initial_adapter: StrPath | None = None,
    stack: Sequence[StrPath] | StrPath | None = None,
    dtype: str | None = None,
    sglang: str | None = None,
    sglang_args: str | None = None,
) -> Report:
    """Repair an adapter exactly, into a new folder, and verify the result. The input is never changed.

    Args:
        path: An adapter's folder or Hub id, or a checkpoint.
        out: A new or empty folder, here or in a bucket. It is not written if the result would not be servable, unless
            shards were rebuilt.
        base: As for `verify`.
        vllm: As for `verify`. It decides which conversions are needed.
        vllm_args: As for `verify`.
        merge: Write a full model instead of an adapter.
        shards: A DeepSpeed or FSDP checkpoint of the same step, if `path` has no shards of its own.
        config: The `adapter_config.json` that training used, if the one in `path` is missing or wrong.
        initial_adapter: The adapter as it was before the first step, for an initialization such as PiSSA.
        stack: The adapters that were merged into the base model before this one was trained, the first one first.
        dtype: With `merge`, the type of the weights. By default the base model's, or float32 if that loses the update.
        sglang: As for `verify`. Beside vLLM, the result is one adapter that both serve.
        sglang_args: As for `verify`.

    Raises:
        UsageError: A path is wrong, or `out` holds something. A refused repair raises nothing.
    """
    if not (os.fspath(path) and os.fspath(out)):
        raise UsageError("A path is empty. Pass an adapter's folder, and a new folder for the result.")
    if dtype is not None and not (merge and dtype in DTYPES):
        raise UsageError(
            f"--dtype is the type of a merged model, and needs --merge. {choices_hint(str(dtype), [*DTYPES])}"
        )

    options = RepairOptions(
        merge=merge,
        shards=_optional_path(shards),
        config=_optional_path(config),
        initial_adapter=_optional_path(initial_adapter),
        stack=as_names("stack", stack),
        dtype=dtype,
    )
    choices = EngineChoices.of(vllm=vllm, vllm_args=vllm_args, sglang=sglang, sglang_args=sglang_args)
    bucket = _empty_bucket(out)
    if bucket:
        out = bucket.local_place(os.urandom(12).hex())
    else:
        out = expanded(out)
    location = locate_last(path, or_checkpoint=False)
    earlier = [locate_last(name, or_checkpoint=True) for name in options.stack]
    _check_paths(out, options, [location, *earlier])

    reader = Reader(base)
    if earlier:
        reader = reader.on_base(reader.read_one(earlier[0]).base)
    facts = _for_this_base(reader.read_one(location))
    found = [check.with_facts(dataclasses.replace(facts, repairs=())) for check in checks_for(facts, choices)]

    with _staged(out, _sources(facts, [location, *earlier], options)) as stage:
        result = _repair(reader, found, location, options, stage)
        is_written = result[0].folder == stage
        if is_written:
            result = [check.in_folder(out) for check in result]
        rows = [report_of(check, convert=merge, merge=not merge) for check in result]
        if is_written:
            write_manifest(stage, manifest_of(result, rows))
    if bucket and is_written:
        _upload(out, bucket)
    return Report(RepairCommands(reader, base, options).add_to(rows, found, failed=options))


def _optional_path(path: StrPath | None) -> Path | None:
    if path is None:
        return None
    return expanded(path)


@contextlib.contextmanager
def _staged(out: Path, sources: list[Path]) -> Iterator[Path]:
    """Yield an empty folder, whose content then appears in `out` all at once."""
    parent = out.absolute().parent
    try:
        temporary.remove_abandoned(out)
        temporary.remove_abandoned(parent)
        with (
            LocalStore(parent).publish(out.absolute().name, PUBLISHED_LAST) as stage,
            no_more_open_than(sources, stage),
        ):
            yield stage
    except OSError as error:
        raise UsageError(f"{out} cannot be written ({error.strerror or error}). Nothing was changed.") from error


def _upload(out: Path, bucket: Bucket) -> None:
    try:
        bucket.for_uploads().upload(out, "", PUBLISHED_LAST)
    except OSError as error:
        raise UsageError(f"The result is in {out}, but was not uploaded. {error.strerror or error}") from None


def _sources(facts: AdapterFacts, adapters: Sequence[Location], options: RepairOptions) -> list[Path]:
    """Return the files and folders whose content goes into the result."""
    paths: list[Path] = []
    for adapter in adapters:
        paths += guarding_paths(adapter.folder, WEIGHTS_FILES)
    if options.shards:
        paths += guarding_paths(options.shards, ())
    if options.merge and facts.base:
        base = local_folder(facts.base.id, facts.base.revision)
        if base:
            paths += [base, *weights_files(base)]
    return paths


def _empty_bucket(out: StrPath) -> Bucket | None:
    """Return the bucket that `out` names, or None for a local folder. It must be empty and writable."""
    if not is_url(out):
        return None
    bucket = Bucket(str(out))
    try:
        if bucket.exists(""):
            raise UsageError(f"{bucket} already holds something. Pass a new folder with --out.")
        bucket.check_writable()
    except OSError as error:
        raise UsageError(str(error)) from None
    return bucket


def _for_this_base(facts: AdapterFacts) -> AdapterFacts:
    """Drop the recorded prompt if this base model has other prompt files, and the saved tokenizer can stand for it.

    The prompt was recorded against the base model of training.
    """
    record = facts.prompt
    if record is None or record.flags or not record.saved_template_agrees:
        return facts
    if facts.adapter.tokenizer and has_other_prompt_files(facts):
        return dataclasses.replace(facts, prompt=None)
    return facts


def _check_paths(out: Path, options: RepairOptions, adapters: Sequence[Location]) -> None:
    try:
        if os.path.lexists(out) and not (out.is_dir() and is_empty(out)):
            raise UsageError(f"{out} already holds something. Pass a new or empty folder with --out.")
        is_inside = any(out.resolve().is_relative_to(adapter.folder.resolve()) for adapter in adapters)
        if is_inside or not out.absolute().name:
            raise UsageError(f"{out} is inside the adapter's folder, which fix never changes. Choose another --out.")
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{out} cannot be opened ({error}).") from error

    for given in (options.shards, options.config, options.initial_adapter):
        if given and not os.path.exists(given):  # noqa: PTH110
            raise UsageError(f"{given} does not exist.")

    real_folders = {os.path.realpath(adapter.folder) for adapter in adapters}
    if len(real_folders) < len(adapters):
        raise UsageError("An adapter is named twice. --stack takes the adapters that were merged before this one.")


def _repair(reader: Reader, found: list[Check], location: Location, options: RepairOptions, stage: Path) -> list[Check]:
    """Write the result into `stage`. If there is none, `stage` stays empty, and the checks say what is still wrong."""
    adapter = None
    refusal = RefusalError("The adapter's files changed during the repair.", "Run fix again when the save is done.")
    try:
        adapter = recover(reader, found, options)
        if options.merge:
            result = _merged(adapter, options, stage)
        else:
            result = _converted(adapter, found, options, stage)
        if state_of(location.home) == location.state:
            return result
    except (RefusalError, ReadError) as error:
        if state_of(location.home) == location.state:
            refusal = _as_refusal(error)

    for path in stage.iterdir():
        temporary.remove(path)
    so_far = found
    if adapter and adapter.repairs:
        so_far = adapter.checks
    return [check.with_refusal(refusal) for check in so_far]


def _as_refusal(error: RefusalError | ReadError) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    return RefusalError(f"{error}.", "Correct that file, or copy it again from where it was saved.")


def _converted(adapter: EditableAdapter, found: list[Check], options: RepairOptions, stage: Path) -> list[Check]:
    """Convert the adapter, write it into `stage` if it is servable, and return its checks.

    Rebuilt weights are written whatever else is wrong. Any other result that is not servable would only mislead.
    """
    is_rebuilt = find_repair(adapter.repairs, RepairKind.REBUILD) is not None
    refusal = None
    try:
        convert(adapter, initial_adapter(adapter, options))
    except (RefusalError, ReadError) as error:
        if not is_rebuilt:
            raise
        refusal = _as_refusal(error)

    result = found
    if adapter.repairs:
        result = adapter.checks
    if not is_rebuilt and errors_on_any(result):
        return result

    _name_the_base(adapter)
    adapter.save(stage)
    serving_files = _copy_tokenizer_files(found, stage)
    if find_repair(adapter.repairs, RepairKind.PORTABLE_TOKENIZER):
        tokenizer_files.rewrite_for_transformers_4(stage)
        tokenizer_files.rewrite_for_transformers_4(stage / SERVING_FOLDER)
    saved = read_back(stage, serving_files)
    facts = dataclasses.replace(adapter.check.facts, folder=stage, adapter=saved, repairs=tuple(adapter.repairs))
    return [measure(check.with_facts(facts).with_refusal(refusal)) for check in adapter.checks]


def _merged(adapter: EditableAdapter, options: RepairOptions, stage: Path) -> list[Check]:
    _name_the_base(adapter)
    merge = Merge(adapter, initial_adapter(adapter, options), options.dtype)
    weights = merge.write(stage)
    others = {path.name: digest(path) for path in sorted(stage.iterdir()) if path.name not in weights}
    files = weights | others

    source = adapter.facts
    base = source.base
    if base:
        base = msgspec.structs.replace(
            base,
            dtype=merge.dtype or base.dtype,
            tokenizer_needs_transformers_5=False,
            has_only_rope_parameters=model_config.has_only_rope_parameters(read_object(stage / "config.json")),
        )
    model = Adapter(files=files, file_names=tuple(files))
    facts = AdapterFacts(stage, model, source.step, base=base, training=source.training, repairs=tuple(adapter.repairs))
    return [Check(facts, check.engine) for check in adapter.found]


def _name_the_base(adapter: EditableAdapter) -> None:
    base = adapter.facts.base
    named = adapter.check.config.base_model_name_or_path
    if base is None or base.id == named:
        return

    adapter.fields |= {"base_model_name_or_path": base.id, "revision": base.revision}
    former = f", instead of {named}" if named else ""
    detail = f"Named {base.id} as the base model{former}. It must have the weights that were trained on."
    adapter.record(RepairKind.BASE_NAME, detail)


def _copy_tokenizer_files(found: Sequence[Check], stage: Path) -> list[str]:
    """Copy the tokenizer's files into `stage`, and return those that the serve command may point to."""
    folder = found[0].folder
    unwanted: set[str] = set()
    for check in found:
        unwanted.update(check.engine.unwanted_files)

    serving = [f"{SERVING_FOLDER}/{name}" for name in (*tokenizer_files.FILES, "generation_config.json")]
    present = [name for name in (*tokenizer_files.FILES, *serving) if (folder / name).is_file()]
    copy_files(folder, [name for name in present if name not in unwanted], stage)
    return [name for name in present if name in serving]
