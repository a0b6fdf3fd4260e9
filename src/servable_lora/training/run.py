"""One training run, as the rules and the manifest see it."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from servable_lora import atomic, pipeline
from servable_lora.base_weights import examine
from servable_lora.errors import ReadError
from servable_lora.manifest import Manifest, write_manifest
from servable_lora.model.adapter import Adapter, digests_in, read_adapter
from servable_lora.model.base import BaseModel
from servable_lora.model.config import changes_base
from servable_lora.model.evidence import Repair
from servable_lora.model.prompt import SERVING_FOLDER, Prompt
from servable_lora.model.sources import local_folder
from servable_lora.model.training import Training
from servable_lora.pipeline import Subject
from servable_lora.repair import arrays, inits, salvage
from servable_lora.repair.arrays import Array
from servable_lora.repair.convert import MAY_BE_CONVERTIBLE, convert
from servable_lora.repair.draft import Draft, RefusalError
from servable_lora.report import AdapterReport
from servable_lora.rules import Case, judge
from servable_lora.target.server import Target
from servable_lora.training import live, prompt
from servable_lora.training.job import Job
from servable_lora.training.libraries import library_versions
from servable_lora.training.log import contained

_ANOTHER_BASE = "PEFT converted it for the original model, and this run has only seen what PiSSA left of that"
_FALSE_START = (
    "PEFT converted it against an adapter that is not known to be the one that this run started from.",
    "Serve the run's output folder or a checkpoint, which the callback has converted.",
)


class Certified(NamedTuple):
    name: str
    subject: Subject
    report: AdapterReport
    manifest: Manifest
    above: list[Path]
    """The folders above the adapter's own that have a manifest for it too."""


class Run:
    """Reads once what stays the same from save to save. Only the ranks that write files need one."""

    def __init__(self, job: Job, target: Target) -> None:
        self.job, self.target = job, target
        self.base: BaseModel | None = None
        self.base_error: str | None = None
        try:
            self.base = live.read_base(job.model, job.loading)
        except ReadError as error:
            self.base_error = str(error)
        # Read now: loading the best checkpoint freezes every parameter, and users edit the config in order to save.
        self.frozen = live.frozen_adapters(job.model)
        self._unsaved = live.unsaved_parameters(job.outer_model)
        self._inits = {name: config.init_lora_weights for name, config in job.model.peft_config.items()}
        self._libraries = library_versions()
        self.initial: dict[str, dict[str, Array]] = {}
        """What PiSSA and its kin started from, by adapter."""
        self.best_step: int | None = None
        """Set once training has ended with the best checkpoint loaded."""

        self._token_count = len(job.renderer.tokenizer) if job.renderer else None
        self._prompt: Prompt | None = None
        self._prompt_files: dict[str, bytes] = {}
        if job.renderer:
            with contained("record the trained prompt"):
                base_folder = local_folder(self.base.id, self.base.revision) if self.base else None
                self._prompt, self._prompt_files = prompt.record(job.renderer, base_folder)

    @property
    def step(self) -> int:
        """The step whose weights the model has."""
        return self.best_step or int(self.job.state.global_step)

    def case(self, adapter: Adapter, name: str, *, converted: bool = False) -> Case:
        """`converted` says that PEFT took the effect of the initialisation out of the adapter as it saved."""
        job, init = self.job, None if converted else self._inits.get(name)
        training = Training(
            step=self.step,
            sharding=job.sharding,
            world_size=job.args.world_size,
            quantization=live.quantization(job.model),
            init_lora_weights=init if isinstance(init, str) else None,
            vocab_size=live.vocab_size(job.model),
            token_count=self._token_count,
            unsaved_parameters=self._unsaved,
            frozen_adapters=tuple(sorted(self.frozen)),
        )
        return Case(adapter, self.target, self.base, self.base_error, training=training, prompt=self._prompt)

    def read(self, folder: Path, names: list[str] | None = None, initial: Path | None = None) -> dict[str, Subject]:
        """The adapters that were just saved under `folder`, by name, each in the form that is to be served.

        `initial` is the adapter that PEFT was told to convert against as it saved.
        """
        folders = live.adapter_folders(self.job.model)
        subjects = {}
        for name in (name for name in names or folders if name not in self.frozen):
            converted = initial is not None and self._started_from(initial, name)
            subjects[name] = saved = self._read_one(
                folder / folders[name], functools.partial(self.case, name=name, converted=converted)
            )
            if initial is None or converted:
                with contained(f"convert {saved.folder}"):
                    subjects[name] = self._served_form(saved, name)
            elif changes_base(self._inits.get(name)):
                subjects[name] = saved.having(refusal=_FALSE_START)
            else:
                subjects[name] = saved.having(base=None, base_error=_ANOTHER_BASE)
        return subjects

    def _started_from(self, folder: Path, name: str) -> bool:
        """On resuming, LLaMA-Factory saves the resumed adapter as the initial one, which loses all training before."""
        if (true := self.initial.get(name)) is None:
            return False
        return all(arrays.same(array, true.get(key, array)) for key, array in inits.read_initial(folder).items())

    def _read_one(self, path: Path, make_case: Callable[[Adapter], Case]) -> Subject:
        for file, content in self._prompt_files.items():
            atomic.write(path / file, content)
        case = make_case(read_adapter(path, also=self._prompt_files))
        return Subject(examine(case, path), path, self.step)

    def _served_form(self, saved: Subject, name: str) -> Subject:
        """The trainer's files stay, for resuming. A conversion goes two levels down, where Trainer does not load it."""
        case = saved.case
        if not (case.adapter.config and case.adapter.tensors and case.base):
            return saved
        if not (case.needs.mixed_experts or {finding.rule for finding in judge(case)} & MAY_BE_CONVERTIBLE):
            return saved
        repairs: list[Repair] = []
        draft = Draft(
            case,
            salvage.read_fields(saved.folder, None, repairs),
            salvage.read_tensors(saved.folder, case.adapter, None, repairs),
            repairs,
        )
        try:
            convert(draft, self.initial.get(name))
        except RefusalError as error:
            return saved.having(refusal=(error.reason, error.alternative))
        if not repairs or draft.faults() - {"missing-flag", "zero-update"}:
            return saved
        draft.save(path := saved.folder / SERVING_FOLDER / name)
        return self._read_one(
            path, lambda adapter: dataclasses.replace(draft.source, adapter=adapter, repairs=tuple(repairs))
        )

    def certify(self, folder: Path, subjects: dict[str, Subject]) -> list[Certified]:
        """Judge them, and write their manifests: beside each, and in each folder that a user might give for it."""
        folders = {name: folder / inner for name, inner in live.adapter_folders(self.job.model).items()}
        first = None if any(folders[name] == folder for name in subjects) else next(iter(subjects), None)
        certified = []
        for name, subject in subjects.items():
            places = [folders[name], folder] if name == first else [folders[name]]
            certified.append(self.write(name, subject, [path for path in places if path != subject.folder]))
        return certified

    def write(self, name: str, subject: Subject, above: list[Path]) -> Certified:
        report = pipeline.assess(subject)
        manifest = pipeline.manifest_of(subject, report, ".", self._libraries)
        with contained(f"write the manifest in {subject.folder}"):
            if subject.folder.is_dir():  # unless rotation has taken it since it was read
                write_manifest(subject.folder, manifest)
                for folder in above:
                    inner = subject.folder.relative_to(folder).as_posix()
                    pointer = pipeline.manifest_of(subject, report, inner, self._libraries)
                    write_manifest(folder, msgspec.structs.replace(pointer, beside=digests_in(folder)))
        return Certified(name, subject, report, manifest, above)
