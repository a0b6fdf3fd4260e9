"""What goes into every manifest of a run. It is read once, and only on the ranks that write files."""

import contextlib
import dataclasses
import itertools
import math
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import Probe, Training
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.fingerprint import Fingerprint, WeightComparison
from servable_lora.artifacts.run_comparisons import ForwardComparison
from servable_lora.errors import ReadError, RefusalError, UsageError
from servable_lora.repair import stack
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.editable import EditableAdapter
from servable_lora.rules import Check
from servable_lora.rules.check import Evidence
from servable_lora.training import live_base, live_model
from servable_lora.training.arguments import Options
from servable_lora.training.base_drift import BaseSample
from servable_lora.training.forward.job import JobResult
from servable_lora.training.log import log_failure
from servable_lora.training.run_info import RunInfo
from servable_lora.training.run_prompt import RunPrompt
from servable_lora.workflows.measuring import measure
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.repair_plan import read_earlier

_LIBRARIES = (
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "trl",
    "deepspeed",
    "bitsandbytes",
    "llamafactory",
    "axolotl",
    "unsloth",
)


class RunRecord:
    def __init__(
        self, info: RunInfo, options: Options, base_sample: BaseSample | None, starts: Mapping[str, live_base.Start]
    ) -> None:
        self._info = info
        self._chats = options.chats
        self.engines = options.engines.engines()

        self.base: BaseModel | None = None
        self._base_error: ReadError | None = None
        try:
            self.base = live_model.read_base(info.model, info.loading)
        except ReadError as error:
            self._base_error = ReadError(str(error))  # without its traceback, which would keep the trainer alive

        # Read now: loading the best checkpoint freezes every parameter, and users edit the config in order to save.
        self.frozen_adapters = live_model.frozen_adapters(info.model)
        self._unsaved = live_model.unsaved_parameters(info.outer_model, info.not_optimized)
        if info.has_value_head:
            self._unsaved = tuple(name for name in self._unsaved if not name.startswith("v_head."))
        self.task = live_model.probed_task(info.model, has_value_head=info.has_value_head)
        self._pooling = live_model.pooling(info.outer_model)
        self.inits = {name: config.init_lora_weights for name, config in info.model.peft_config.items()}
        self.base_sample = base_sample or BaseSample(info.model)
        self.libraries = _library_versions()
        self.initial_adapters: dict[str, dict[str, LazyArray]] = {}
        """For an initialization that changes the base weights, such as PiSSA: each adapter before the first step."""
        self.best_step: int | None = None
        """Set once training has ended with the best checkpoint loaded."""

        self._token_count: int | None = None
        self._pads_with_eos = False
        if info.renderer:
            self._token_count = len(info.renderer.tokenizer)
            pad_id = getattr(info.model.config, "pad_token_id", None)
            eos_id = info.renderer.tokenizer.eos_token_id
            self._pads_with_eos = eos_id is not None and pad_id == eos_id

        base_folder = local_folder(self.base.id, self.base.revision) if self.base else None
        self.base_folder = base_folder
        self.prompt = RunPrompt(
            info,
            base_folder,
            options.chats,
            generates=self.task == "generate" and self._pooling is None,
            skips_eos=self.task == "classify" and self._pads_with_eos and not info.has_value_head,
            embeds_as_chat=self._pooling is not None and self._pooling.as_chat,
        )

        self._active = live_model.active_adapters(info.model)
        self.compared_adapter = live_model.trained_adapter(info.model)
        """The one whose forward pass is compared with that of its files."""
        self.forward_pass: ForwardComparison | None = None
        self._layers = {name: live_model.lora_layers(info.model, name) for name in self.inits}
        self._fingerprint: Fingerprint = {}
        self._base_weights: WeightComparison | None = None
        self.config_changes: dict[str, Any] | None = None
        """Where the live config differs from the base model's."""
        self._effective_changes: dict[str, Any] | None = None
        if base_folder:
            with log_failure("compare the base model's weights with its files"):
                on_base = Check(AdapterFacts(base_folder, Adapter(), base=self.base), self.engines[0])
                self._fingerprint, self._base_weights = live_base.compare(starts, on_base)
            with log_failure("compare the base model's config with its file"):
                self.config_changes = live_base.config_overrides(info.model, base_folder)

        self.earlier: list[EditableAdapter] = []
        """The adapters that were merged before training. They stay in memory, since the run may replace their files."""
        self.earlier_paths: tuple[str, ...] = ()
        self._refusal: RefusalError | None = None
        if self.base and (self._base_weights is None or self._base_weights.differing):
            if options.stack:
                self.earlier_paths = options.stack
            elif self._base_weights:
                self.earlier_paths = info.merged_adapters
            self._read_earlier(Reader().on_base(self.base))

    def _read_earlier(self, reader: Reader) -> None:
        try:
            earlier = read_earlier(reader, self.earlier_paths, self.engines)
            for adapter in earlier:
                adapter.tensors = {key: LazyArray.of(array.load()) for key, array in adapter.tensors.items()}
            self.earlier = earlier
        except RefusalError as error:
            self._refusal = RefusalError(error.detail, error.remedy)
        except (ReadError, UsageError, OSError) as error:
            self._refusal = RefusalError(f"An earlier adapter could not be read: {error}", "Check its path.")

    @property
    def has_other_base_weights(self) -> bool:
        return self._base_weights is not None and self._base_weights.differing > 0

    def add_forward_result(self, result: JobResult) -> None:
        """Keep the newest result. A difference is never forgotten, since the adapter was trained with it."""
        earlier = self.forward_pass
        comparison = result.comparison
        if earlier and earlier.result == "differs" and comparison.result != "differs":
            if comparison.result != "same":
                return
            reason = f"the model differed from its files at step {earlier.step}, and it is not known for how long"
            comparison = ForwardComparison("failed", reason, comparison.step)

        self.forward_pass = comparison
        if result.config_overrides is not None:
            self._effective_changes = result.config_overrides

    @property
    def config_overrides(self) -> dict[str, Any]:
        """The changes of the config that a server needs: those that have an effect, as far as that is known."""
        if self._effective_changes is not None:
            return self._effective_changes
        return self.config_changes or {}

    def with_probe(self, checks: Sequence[Check], probe: Probe | None) -> list[Check]:
        facts = checks[0].facts
        if facts.training and facts.training.merged_adapters:
            probe = stack.on_original_base(probe, self._fingerprint, self.earlier)
        facts = dataclasses.replace(facts, probe=probe)
        return [check.with_facts(facts) for check in checks]

    def checks_of(self, facts: AdapterFacts) -> list[Check]:
        """Return a check for each engine of this run."""
        return [measure(Check(facts, engine, Evidence(refusal=self._refusal))) for engine in self.engines]

    def facts_of(self, folder: Path, adapter: Adapter, name: str, *, converted: bool = False) -> AdapterFacts:
        """Return the facts of one adapter of this run.

        `converted` says that PEFT converted the adapter to plain LoRA as it saved.
        """
        info = self._info
        init = None if converted else self.inits.get(name)
        other_active_adapters: tuple[str, ...] = ()
        if name in self._active:
            other_active_adapters = tuple(other for other in self._active if other != name)

        training = Training(
            step=self.best_step or int(info.progress.global_step),
            sharding=info.sharding,
            world_size=info.settings.world_size,
            quantization=live_model.quantization(info.model),
            init_lora_weights=init if isinstance(init, str) else None,
            vocab_size=live_model.vocab_size(info.model),
            token_count=self._token_count,
            task=self.task,
            problem_type=getattr(info.model.config, "problem_type", None),
            pads_with_eos=self._pads_with_eos,
            unsaved_parameters=self._unsaved,
            frozen_adapters=tuple(sorted(self.frozen_adapters)),
            base_drift=self.base_sample.drift(),
            base_in_16_bits=self.base_sample.in_16_bits,
            merges_for_generation=info.settings.generates_with_engine,
            lora_modules=len(self._layers[name]) if name in self._layers else None,
            config_overrides=self.config_overrides,
            other_active_adapters=other_active_adapters,
            other_scales=dict(itertools.islice(_other_scales(adapter, name, self._layers.get(name, {})), 3)),
            keeps_all_checkpoints=info.settings.keeps_all_checkpoints,
            rows=self.prompt.rows,
            images=self.prompt.images,
            forward_pass=self.forward_pass if name == self.compared_adapter else None,
        )
        return AdapterFacts(
            folder,
            adapter,
            training.step,
            pooling=self._pooling,
            value_head="reward" if info.has_value_head else None,
            base=self.base,
            base_error=self._base_error,
            base_weights=self._base_weights,
            training=training,
            prompt=self.prompt.prompt,
            chats=self._chats,
            fingerprint=self._fingerprint,
            recorded_base=None if self.config_changes is None else self.base,
        )

    def planned(self, folder: Path, name: str) -> AdapterFacts:
        """Return the facts of the adapter that a save will write, which has names and shapes but no values."""
        return self.facts_of(folder, live_model.planned_adapter(self._info.model, name), name)


def _other_scales(adapter: Adapter, name: str, layers: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield each module whose live scale differs from the one in the saved config, with its live scale.

    PEFT keeps each layer's scale in memory only, where `set_scale` and schedules change it.
    """
    if not adapter.config:
        return

    for pair in adapter.pairs:
        live = getattr(layers.get(pair.module), "scaling", {}).get(name)
        if isinstance(live, int | float) and not math.isclose(live, adapter.lora.scale(pair.module), rel_tol=1e-3):
            yield pair.module, float(live)


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    imported = [name for name in _LIBRARIES if name in sys.modules]
    for name in ("servable-lora", *imported):
        with contextlib.suppress(metadata.PackageNotFoundError):  # it is run from a source folder
            versions[name] = metadata.version(name)
    return versions
