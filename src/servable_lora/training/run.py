"""One training run, as the rules and the manifest see it."""

from pathlib import Path

from servable_lora import pipeline
from servable_lora.errors import ReadError
from servable_lora.manifest import Manifest, TargetRecord, write_manifest
from servable_lora.model.adapter import Adapter, read_adapter
from servable_lora.model.base import BaseModel
from servable_lora.model.training import Training
from servable_lora.report import AdapterReport
from servable_lora.rules import Case
from servable_lora.target.server import Target
from servable_lora.training import fingerprints, live
from servable_lora.training.job import Job
from servable_lora.training.log import contained


class Run:
    """Gathers once what stays the same from save to save. Only the ranks that write files need one."""

    def __init__(self, job: Job, target: Target) -> None:
        self.job, self.target = job, target
        model, tokenizer = job.model, job.tokenizer
        self.base: BaseModel | None = None
        self.base_error: str | None = None
        try:
            self.base = live.read_base(model)
        except ReadError as error:
            self.base_error = str(error)
        # Read now: loading the best checkpoint freezes every parameter, and users edit the config in order to save.
        self.frozen = live.frozen_adapters(model)
        self._unsaved = live.unsaved_parameters(model)
        self._inits = {name: config.init_lora_weights for name, config in model.peft_config.items()}
        self._token_count = None if tokenizer is None else len(tokenizer)
        self._tokenizer = None if tokenizer is None else fingerprints.tokenizer_record(tokenizer)
        self._libraries = fingerprints.library_versions()

    def case(self, adapter: Adapter, name: str, *, converted: bool = False) -> Case:
        """`converted` says that PEFT took the effect of the initialisation out of the adapter as it saved."""
        init = None if converted else self._inits.get(name)
        training = Training(
            step=self.job.state.global_step,
            sharding=self.job.sharding,
            world_size=self.job.args.world_size,
            quantization=live.quantization(self.job.model),
            init_lora_weights=init if isinstance(init, str) else None,
            vocab_size=live.vocab_size(self.job.model),
            token_count=self._token_count,
            unsaved_parameters=self._unsaved,
            frozen_adapters=tuple(sorted(self.frozen)),
        )
        return Case(adapter, self.target, self.base, self.base_error, training=training)

    def certify(self, folder: Path, names: list[str] | None = None, *, converted: bool = False) -> list[AdapterReport]:
        """Verify the adapters that were just saved under `folder`, and write their manifests."""
        folders = live.adapter_folders(self.job.model)
        names = [name for name in names or folders if name not in self.frozen]
        reports = []
        for name in names:
            path = folder / folders[name]
            case = self.case(read_adapter(path), name, converted=converted)
            report = pipeline.assess(case, path, self.job.state.global_step)
            reports.append(report)
            with contained(f"write the manifest in {path}"):
                if path.is_dir():
                    write_manifest(path, self._manifest(case, report, "."))
                if name == names[0] and all(folders[other] != "." for other in names):
                    write_manifest(folder, self._manifest(case, report, folders[name]))
        return reports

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
            tokenizer=self._tokenizer,
            libraries=self._libraries,
            base=self.base,
        )
