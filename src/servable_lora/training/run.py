"""One training run, as the rules and the manifest see it."""

from pathlib import Path
from typing import NamedTuple

from servable_lora import atomic, pipeline
from servable_lora.errors import ReadError
from servable_lora.manifest import Manifest, TargetRecord, write_manifest
from servable_lora.model.adapter import Adapter, read_adapter
from servable_lora.model.base import BaseModel
from servable_lora.model.prompt import Prompt
from servable_lora.model.sources import local_folder
from servable_lora.model.training import Training
from servable_lora.report import AdapterReport
from servable_lora.rules import Case
from servable_lora.target.server import Target
from servable_lora.training import live, prompt
from servable_lora.training.job import Job
from servable_lora.training.libraries import library_versions
from servable_lora.training.log import contained


class Certified(NamedTuple):
    name: str
    report: AdapterReport
    manifest: Manifest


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

    def certify(self, folder: Path, names: list[str] | None = None, *, converted: bool = False) -> list[Certified]:
        """Verify the adapters that were just saved under `folder`, and write their manifests."""
        folders = live.adapter_folders(self.job.model)
        names = [name for name in names or folders if name not in self.frozen]
        certified = []
        for name in names:
            path = folder / folders[name]
            for file, content in self._prompt_files.items():
                atomic.write(path / file, content)
            case = self.case(read_adapter(path, also=self._prompt_files), name, converted=converted)
            report = pipeline.assess(case, path, self.job.state.global_step)
            certified.append(Certified(name, report, self._manifest(case, report, ".")))
            with contained(f"write the manifest in {path}"):
                write_manifest(path, certified[-1].manifest)
                if name == names[0] and all(folders[other] != "." for other in names):
                    write_manifest(folder, self._manifest(case, report, folders[name]))
        return certified

    def _manifest(self, case: Case, report: AdapterReport, adapter_path: str) -> Manifest:
        assert case.training is not None
        flags = self.target.flags
        return Manifest(
            schema_version=1,
            verdict=report.verdict,
            evidence=report.evidence,
            findings=report.findings,
            adapter_path=adapter_path,
            files=case.adapter.files,
            target=TargetRecord(report.target, self.target.source, flags.argv if flags else None),
            serve=report.serve and pipeline.command(case, Path(report.path), adapter_path),
            training=case.training,
            lora=case.adapter.config,
            prompt=self._prompt,
            libraries=self._libraries,
            base=self.base,
        )
