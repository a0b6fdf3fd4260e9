"""From a broken adapter to a new folder that serves."""

import dataclasses
import os
import re
import shutil
from pathlib import Path

import msgspec

from servable_lora import atomic, pipeline, reading
from servable_lora.base_weights import examine
from servable_lora.discovery import Location, locate_last
from servable_lora.errors import ReadError, UsageError
from servable_lora.manifest import write_manifest
from servable_lora.model import tokenizer
from servable_lora.model.adapter import PISSA_HELPERS, Adapter, read_adapter
from servable_lora.model.config import CONFIG_FILE, changes_base, parse_config
from servable_lora.model.evidence import Repair
from servable_lora.model.prompt import INITIAL_FOLDER, SERVING_FOLDER
from servable_lora.model.weights import Digest, digest
from servable_lora.pipeline import Subject
from servable_lora.reading import StrPath
from servable_lora.repair import inits, salvage
from servable_lora.repair.arrays import Array
from servable_lora.repair.convert import convert
from servable_lora.repair.draft import Draft, RefusalError
from servable_lora.repair.merge import merge
from servable_lora.report import AdapterReport
from servable_lora.rules import Case, judge
from servable_lora.rules.core import verdict_of
from servable_lora.rules.features import FIX
from servable_lora.target.server import Wish


@dataclasses.dataclass(frozen=True)
class Request:
    path: StrPath
    out: Path
    base: StrPath | None
    wish: Wish
    merge: bool
    shards: Path | None
    config: Path | None
    initial_adapter: Path | None


def fix(request: Request) -> AdapterReport:
    location = locate_last(request.path, or_checkpoint=False)
    _check_paths(request, location.folder)
    bases = reading.Bases(request.base)
    found = reading.read_one(location, bases, request.wish).having(repairs=())
    out = request.out.absolute()
    stage = out.with_name(atomic.temporary_name())
    try:
        stage.mkdir(parents=True)
        report = _write(request, found, location, bases, stage)
        if any(stage.iterdir()):
            stage.replace(out)  # which fails if another run has filled it since
        return report
    except OSError as error:
        taken = out.is_dir() and any(out.iterdir())
        reason = "it is no longer empty" if taken else error.strerror
        raise UsageError(f"{request.out} cannot be written ({reason}). Nothing was changed.") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _check_paths(request: Request, folder: Path) -> None:
    out = request.out
    try:
        if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
            raise UsageError(f"{out} already holds something. Give --out a new or empty folder.")
        if out.resolve().is_relative_to(folder.resolve()) or not out.absolute().name:
            raise UsageError(f"{out} is inside the adapter's folder, which fix never changes. Choose another --out.")
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{out} cannot be opened ({error}).") from error
    for given in filter(None, [request.shards, request.config, request.initial_adapter]):
        if not os.path.exists(given):  # noqa: PTH110
            raise UsageError(f"{given} does not exist.")


def _write(request: Request, found: Subject, location: Location, bases: reading.Bases, stage: Path) -> AdapterReport:
    """Fill `stage`, or leave it empty if nothing could be mended."""
    draft, refusal = None, None
    tried = "`servable-lora fix --merge`" if request.merge else FIX
    try:
        draft = _salvage(request, found, location, bases)
        initial = _initial_adapter(request, found.folder) if changes_base(draft.case().init) else None
        if request.merge:
            _name_the_base(draft)
            case = _merged(draft, stage, merge(draft, found.folder, initial, stage))
            return _recorded(Subject(case, request.out, found.step), stage, tried)
        convert(draft, initial)
    except RefusalError as error:
        refusal = (error.reason, error.alternative)
    except ReadError as error:
        refusal = (f"{error}.", "Mend that file, or copy it again from where it was saved.")
    if draft is None or request.merge or not _is_worth_writing(draft, found, refusal):
        for path in stage.iterdir():
            path.unlink()
        unchanged = found if draft is None or not draft.repairs else found._replace(case=draft.case())
        return _without_advice(pipeline.assess(unchanged.having(refusal=refusal)), tried)

    _name_the_base(draft)
    draft.save(stage)
    carried = _carry_over(found.folder, stage)
    case = dataclasses.replace(
        draft.case(), adapter=read_adapter(stage, carried), refusal=refusal, repairs=tuple(draft.repairs)
    )
    return _recorded(Subject(examine(case, stage), request.out, found.step), stage, tried)


def _salvage(request: Request, found: Subject, location: Location, bases: reading.Bases) -> Draft:
    repairs: list[Repair] = []
    config_file = request.config / CONFIG_FILE if request.config and request.config.is_dir() else request.config
    fields = salvage.read_fields(found.folder, config_file, repairs)
    config = parse_config(fields)
    tensors = salvage.read_tensors(found.folder, found.case.adapter, request.shards, repairs)
    rules = {finding.rule for finding in judge(found.case)}
    if "manifest-mismatch" in rules and not {repair.name for repair in repairs} & {"rebuild", "given-config"}:
        raise RefusalError("The files are not those that were saved.", "If you changed them, delete the manifest.")
    return Draft(dataclasses.replace(found.case, **bases.fields(config, location)), fields, tensors, repairs)


def _initial_adapter(request: Request, folder: Path) -> dict[str, Array] | None:
    """The one given, or the one that the callback or LLaMA-Factory kept in the run's output folder."""
    names = (f"{INITIAL_FOLDER}/default", PISSA_HELPERS[0])
    kept = (run / name for run in (folder, folder.absolute().parent) for name in names)
    initial = request.initial_adapter or next(filter(Path.is_dir, kept), None)
    return inits.read_initial(initial) if initial else None


def _is_worth_writing(draft: Draft, found: Subject, refusal: object) -> bool:
    """A rebuild is, whatever else is wrong. Otherwise a folder that does not serve would only mislead."""
    if any(repair.name == "rebuild" for repair in draft.repairs):
        return True
    case = draft.case() if draft.repairs else found.case
    return refusal is None and verdict_of(judge(case)) != "unservable"


def _name_the_base(draft: Draft) -> None:
    base, config = draft.source.base, draft.config
    if base and base.id != config.base_model_name_or_path:
        draft.fields |= {"base_model_name_or_path": base.id, "revision": base.revision}
        former = f", in place of {config.base_model_name_or_path}" if config.base_model_name_or_path else ""
        draft.did("base-name", f"Named {base.id} as the base{former}. It must have the weights that were trained on.")


def _carry_over(folder: Path, stage: Path) -> list[str]:
    """Copy the tokenizer's files, and give those among them that the serve command may point to."""
    serving = [f"{SERVING_FOLDER}/{name}" for name in (*tokenizer.FILES, "generation_config.json")]
    present = [name for name in (*tokenizer.FILES, *serving) if (folder / name).is_file()]
    for name in present:
        atomic.copy(folder / name, stage / name)
    return [name for name in present if name in serving]


def _merged(draft: Draft, stage: Path, weights: dict[str, Digest]) -> Case:
    files = weights | {path.name: digest(path) for path in sorted(stage.iterdir()) if path.name not in weights}
    adapter = Adapter(files=files, neighbours=tuple(files))
    source = draft.source
    return Case(adapter, source.target, source.base, training=source.training, repairs=tuple(draft.repairs))


def _recorded(subject: Subject, stage: Path, tried: str) -> AdapterReport:
    report = _without_advice(pipeline.assess(subject), tried)
    write_manifest(stage, pipeline.manifest_of(subject, report))
    return report


def _without_advice(report: AdapterReport, tried: str) -> AdapterReport:
    """Leave out of the remedies each sentence that recommends the command that has just been run."""

    def rest(remedy: str) -> str:
        return " ".join(sentence for sentence in re.split(r"(?<=\.) ", remedy) if tried not in sentence)

    findings = tuple(msgspec.structs.replace(finding, remedy=rest(finding.remedy)) for finding in report.findings)
    return msgspec.structs.replace(report, findings=findings)
