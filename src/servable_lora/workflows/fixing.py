"""`fix`: from a broken adapter to a new folder that is servable."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.adapter import WEIGHTS_FILES, Adapter, read_back
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import weights_files
from servable_lora.artifacts.discovery import Location, locate_last, state_of
from servable_lora.artifacts.folder_names import guarding_paths
from servable_lora.artifacts.manifest import PUBLISHED_LAST, write_manifest
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.artifacts.report import Report
from servable_lora.engines.choice import TargetOptions
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError, RefusalError, UsageError
from servable_lora.formats import tokenizer_files
from servable_lora.formats.scanning import digest
from servable_lora.repair.convert import convert
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge import Merge
from servable_lora.repair.rounding import DTYPES
from servable_lora.rules import CheckInput
from servable_lora.rules.conventions import key_of
from servable_lora.rules.inputs import Second
from servable_lora.rules.judging import errors_on_any
from servable_lora.storage import atomic, temporary
from servable_lora.storage.object_storage import Bucket, is_url
from servable_lora.storage.paths import StrPath, as_names, expanded
from servable_lora.storage.permissions import no_more_open_than
from servable_lora.storage.store import LocalStore, is_empty
from servable_lora.text import choices_hint
from servable_lora.workflows.base_values import with_base_values
from servable_lora.workflows.prompts import has_other_prompt_files
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.repair_command import RepairCommands, RepairOptions
from servable_lora.workflows.repair_plan import initial_adapter, recover
from servable_lora.workflows.reporting import manifest_of, reports_of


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
    trust_remote_code: bool = False,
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
        trust_remote_code: Has no effect, since no repair runs any of the base model's code.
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
    shards, config, initial = (None if each is None else expanded(each) for each in (shards, config, initial_adapter))
    options = RepairOptions(merge, shards, config, initial, as_names("stack", stack), dtype)
    reader, bucket = Reader(base, TargetOptions.of(vllm, vllm_args, sglang, sglang_args)), _empty_bucket(out)
    out = bucket.local_place(os.urandom(12).hex()) if bucket else expanded(out)
    location, earlier = (
        locate_last(path, or_checkpoint=False),
        [locate_last(p, or_checkpoint=True) for p in options.stack],
    )
    for source in (location, *earlier):
        _check_paths(out, options, source.folder)
    if len({os.path.realpath(source.folder) for source in (location, *earlier)}) <= len(earlier):
        raise UsageError("An adapter is named twice. --stack takes the adapters that were merged before this one.")
    reader = reader.on_base(reader.read_one(earlier[0]).base) if earlier else reader
    found = _for_this_base(reader.read_one(location)).updated(repairs=())
    try:
        for folder in (out, out.absolute().parent):
            temporary.remove_abandoned(folder)
        with (
            LocalStore(out.absolute().parent).publish(out.absolute().name, PUBLISHED_LAST) as stage,
            no_more_open_than(_sources(found, [location, *earlier], options), stage),
        ):
            result = _repair(reader, found, location, options, stage)
            written = result.folder == stage
            result = result.updated(folder=out) if written else result
            rows = reports_of(result, convert=merge, merge=not merge)
            if written:
                write_manifest(stage, manifest_of(result, rows))
    except OSError as error:
        raise UsageError(f"{out} cannot be written ({error.strerror or error}). Nothing was changed.") from error
    if bucket and written:
        try:
            bucket.upload(out, "", PUBLISHED_LAST)
        except OSError as error:
            raise UsageError(f"The result is in {out}, but was not uploaded. {error.strerror or error}") from None
    return Report(RepairCommands(reader, base, options).add_to(rows, found, failed=options))


def _sources(found: Check, adapters: Sequence[Location], options: RepairOptions) -> list[Path]:
    """The files and folders whose content goes into the result."""
    paths = [path for each in adapters for path in guarding_paths(each.folder, WEIGHTS_FILES)]
    if options.shards:
        paths += guarding_paths(options.shards, ())
    base = local_folder(found.base.id, found.base.revision) if options.merge and found.base else None
    if base:
        paths += [base, *weights_files(base)]
    return paths


def _empty_bucket(out: StrPath) -> Bucket | None:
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


def _for_this_base(check: Check) -> Check:
    """The prompt was recorded against training's base model. On another, the saved tokenizer can stand for it."""
    record, has_tokenizer = check.prompt, check.adapter.tokenizer is not None
    if record and not record.flags and record.saved_template_agrees and has_tokenizer and has_other_prompt_files(check):
        return with_base_values(check.updated(prompt=None))
    return check


def _check_paths(out: Path, options: RepairOptions, folder: Path) -> None:
    try:
        if os.path.lexists(out) and not (out.is_dir() and is_empty(out)):
            raise UsageError(f"{out} already holds something. Pass a new or empty folder with --out.")
        if out.resolve().is_relative_to(folder.resolve()) or not out.absolute().name:
            raise UsageError(f"{out} is inside the adapter's folder, which fix never changes. Choose another --out.")
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{out} cannot be opened ({error}).") from error
    for given in filter(None, [options.shards, options.config, options.initial_adapter]):
        if not os.path.exists(given):  # noqa: PTH110
            raise UsageError(f"{given} does not exist.")


def _repair(reader: Reader, found: Check, location: Location, options: RepairOptions, stage: Path) -> Check:
    """The result, in `stage`. If there is none, `stage` stays empty and this gives what is still wrong."""
    adapter = None
    refusal = RefusalError("The adapter's files changed during the repair.", "Run fix again when the save is done.")
    try:
        adapter = recover(reader, found, options)
        result = _merged(adapter, options, stage) if options.merge else _converted(adapter, found, options, stage)
        if state_of(location.home) == location.state:
            return result
    except (RefusalError, ReadError) as error:
        if state_of(location.home) == location.state:
            refusal = _as_refusal(error)
    for path in stage.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return (adapter.check if adapter and adapter.repairs else found).updated(refusal=refusal)


def _as_refusal(error: RefusalError | ReadError) -> RefusalError:
    remedy = "Correct that file, or copy it again from where it was saved."
    return error if isinstance(error, RefusalError) else RefusalError(f"{error}.", remedy)


def _converted(adapter: EditableAdapter, found: Check, options: RepairOptions, stage: Path) -> Check:
    """Rebuilt weights are written whatever else is wrong. Any other result that is not servable would only mislead."""
    rebuilt, refusal = any(repair.name == "rebuild" for repair in adapter.repairs), None
    try:
        convert(adapter, initial_adapter(adapter, options))
    except (RefusalError, ReadError) as error:
        if not rebuilt:
            raise
        refusal = _as_refusal(error)
    if not rebuilt and errors_on_any(result := adapter.check if adapter.repairs else found):
        return result
    _name_the_base(adapter)
    adapter.save(stage)
    saved = read_back(stage, _copy_tokenizer_files(found, stage))
    return with_base_values(
        adapter.check.updated(folder=stage, adapter=saved, refusal=refusal, repairs=tuple(adapter.repairs))
    )


def _merged(adapter: EditableAdapter, options: RepairOptions, stage: Path) -> Check:
    _name_the_base(adapter)
    merge = Merge(adapter, initial_adapter(adapter, options), options.dtype)
    weights = merge.write(stage)
    files = weights | {path.name: digest(path) for path in sorted(stage.iterdir()) if path.name not in weights}
    source, model = adapter.source, Adapter(files=files, file_names=tuple(files))
    base = source.base and msgspec.structs.replace(source.base, dtype=merge.dtype or source.base.dtype)
    check = CheckInput(stage, model, source.target, source.step, base=base, training=source.training)
    return check.updated(repairs=tuple(adapter.repairs), second=source.second and Second(source.second.target))


def _name_the_base(adapter: EditableAdapter) -> None:
    base, named = adapter.source.base, adapter.check.config.base_model_name_or_path
    if base and base.id != named:
        adapter.fields |= {"base_model_name_or_path": base.id, "revision": base.revision}
        former = f", instead of {named}" if named else ""
        adapter.record(
            "base-name", f"Named {base.id} as the base model{former}. It must have the weights that were trained on."
        )


def _copy_tokenizer_files(found: Check, stage: Path) -> list[str]:
    """Returns those among them that the serve command may point to. SGLang may reject `added_tokens.json`."""
    folder, is_for_sglang = found.folder, any(key_of(each.target) == "sglang" for each in found.on_each())
    serving = [f"{SERVING_FOLDER}/{name}" for name in (*tokenizer_files.FILES, "generation_config.json")]
    present = [name for name in (*tokenizer_files.FILES, *serving) if (folder / name).is_file()]
    for name in (name for name in present if not (is_for_sglang and name == "added_tokens.json")):
        atomic.copy(folder / name, stage / name)
    return [name for name in present if name in serving]
