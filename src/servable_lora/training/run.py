"""One training run, as the rules and the manifest see it."""

from pathlib import Path
from typing import NamedTuple

from servable_lora import atomic, pipeline
from servable_lora.base_weights import examine
from servable_lora.errors import ReadError
from servable_lora.manifest import Manifest, TargetRecord, write_manifest
from servable_lora.model.adapter import Adapter, read_adapter
from servable_lora.model.base import BaseModel
from servable_lora.model.prompt import Prompt
from servable_lora.model.sources import local_folder
from servable_lora.model.training import Training
from servable_lora.pipeline import Subject
from servable_lora.report import AdapterReport
from servable_lora.rules import Case
from servable_lora.target.server import Target
from servable_lora.training import live, prompt
from servable_lora.training.job import Job
from servable_lora.training.libraries import library_versions
from servable_lora.training.log import contained


class Certified(NamedTuple):
    name: str
    subject: Subject
    report: AdapterReport
    manifest: Manifest
    root: Path | None
    """The folder above the adapter's own, if that has a manifest for it too."""


class Run:
    """Reads once what stays the same from save to save. Only the ranks that write files need one."""

    def __init__(self, job: Job, target: Target) -> None:
        self.job, self.target = job, target
        self.base: BaseModel | None = None
        self.base_error: str | None = None
        try:
            self.base = live.read_base(job.model)
        except ReadError as error:
            self.base_error = str(error)
        # Read now: loading the best checkpoint freezes every parameter, and users edit the config in order to save.
        self.frozen = live.frozen_adapters(job.model)
        self._unsaved = live.unsaved_parameters(job.outer_model)
        self._inits = {name: config.init_lora_weights for name, config in job.model.peft_config.items()}
        self._libraries = library_versions()

        self._token_count = len(job.renderer.tokenizer) if job.renderer else None
        self._prompt: Prompt | None = None
        self._prompt_files: dict[str, bytes] = {}
        if job.renderer:
            with contained("record the trained prompt"):
                base_folder = local_folder(self.base.id, self.base.revision) if self.base else None
                self._prompt, self._prompt_files = prompt.record(job.renderer, base_folder)

    def case(self, adapter: Adapter, name: str, *, converted: bool = False) -> Case:
        """`converted` says that PEFT took the effect of the initialisation out of the adapter as it saved."""
        job, init = self.job, None if converted else self._inits.get(name)
        training = Training(
            step=job.state.global_step,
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

    def read(self, folder: Path, names: list[str] | None = None, *, converted: bool = False) -> dict[str, Subject]:
        """The adapters that were just saved under `folder`, by name."""
        folders = live.adapter_folders(self.job.model)
        subjects = {}
        for name in (name for name in names or folders if name not in self.frozen):
            path = folder / folders[name]
            for file, content in self._prompt_files.items():
                atomic.write(path / file, content)
            case = self.case(read_adapter(path, also=self._prompt_files), name, converted=converted)
            subjects[name] = Subject(examine(case, path), path, self.job.state.global_step)
        return subjects

    def certify(self, folder: Path, subjects: dict[str, Subject]) -> list[Certified]:
        """Judge them, and write their manifests."""
        has_own = any(subject.folder == folder for subject in subjects.values())
        return [
            self.write(name, subject, None if has_own or number else folder)
            for number, (name, subject) in enumerate(subjects.items())
        ]

    def write(self, name: str, subject: Subject, root: Path | None) -> Certified:
        report = pipeline.assess(subject)
        certified = Certified(name, subject, report, self._manifest(subject, report, "."), root)
        with contained(f"write the manifest in {subject.folder}"):
            if subject.folder.is_dir():  # unless rotation has taken it since it was read
                write_manifest(subject.folder, certified.manifest)
                if root:
                    write_manifest(root, self._manifest(subject, report, subject.folder.relative_to(root).as_posix()))
        return certified

    def _manifest(self, subject: Subject, report: AdapterReport, adapter_path: str) -> Manifest:
        case, flags = subject.case, self.target.flags
        assert case.training is not None
        return Manifest(
            schema_version=1,
            verdict=report.verdict,
            evidence=report.evidence,
            findings=report.findings,
            adapter_path=adapter_path,
            files=case.adapter.files,
            target=TargetRecord(report.target, self.target.source, flags.argv if flags else None),
            serve=report.serve and pipeline.command(subject, adapter_path),
            training=case.training,
            lora=case.adapter.config,
            prompt=self._prompt,
            smoke=case.smoke,
            probe=case.probe,
            libraries=self._libraries,
            base=self.base,
        )
