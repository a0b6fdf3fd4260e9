"""Start the comparison of the forward pass, which a child process then finishes beside training."""

import contextlib
import math
import tempfile
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from peft import PeftModel

from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.run_comparisons import ForwardComparison, Result
from servable_lora.storage.deadlines import in_background
from servable_lora.training import live_model
from servable_lora.training.forward import live_outputs
from servable_lora.training.forward.job import Job, JobResult, LiveOutputs
from servable_lora.training.forward.live_outputs import STRONG, LiveRunner
from servable_lora.training.forward.outputs import Outputs, distance
from servable_lora.training.forward.worker import worker
from servable_lora.training.live_passes import LivePasses
from servable_lora.training.log import log_failure
from servable_lora.training.patching import without_wrapping
from servable_lora.training.run_info import RunInfo
from servable_lora.training.run_record import RunRecord
from servable_lora.training.saving.conversion import read_in_servable_form
from servable_lora.training.sharding.ranks import RankError, from_every_rank, together
from servable_lora.training.upstream import StateDict

_UNCHANGED = 1e-4


class _Plan(NamedTuple):
    """What the ranks agree on before they run the model."""

    ids: list[int]
    adapter: str
    changes_base: bool
    """Whether the live base weights are not those of the files, by design. A converted adapter makes up for that."""


class _SavedAdapter(NamedTuple):
    scratch: "tempfile.TemporaryDirectory[str]"
    folder: Path


class _Earlier(NamedTuple):
    """What shows whether the model has changed since a comparison."""

    base: Outputs
    adapter_state: object


class ForwardCheck:
    """Every rank must call `start` and `has_changed`. Neither raises an error."""

    def __init__(
        self, info: RunInfo, passes: LivePasses, gather: Callable[[], StateDict], record: Callable[[], RunRecord]
    ) -> None:
        self._info = info
        self._passes = passes
        self._gather = gather
        self._record = record
        self._plan: _Plan | None = None
        self._earlier: _Earlier | None = None
        self.result: futures.Future[JobResult] | None = None
        """That of the latest comparison, on the ranks that write files."""

    def warm_up(self) -> None:
        if _why_not_compared(self._info, self._record()) is None:
            worker().warm_up()

    def start(self, choose_row: Callable[[], list[int]]) -> None:
        """Save the adapter to a temporary folder, run the live model, and give both to the child process."""
        result: Result = "failed"
        try:
            with together(self._info.settings.device):
                plan = self._plan_for(choose_row)
            self._plan = from_every_rank(plan)[0]
            if self._plan is None:
                return

            result = "not-compared"  # if only the trainer's own gather of the whole model works, as it will for a save
            weights = self._gather() if self._passes.is_sharded else None
            result = "failed"
            with together(self._info.settings.device):
                self._run(self._plan, weights)
        except RankError as error:
            with log_failure("record why the forward pass was not compared"):
                self._finish(result, str(error).strip().partition("\n")[0][:200])

    def has_changed(self) -> bool:
        """Whether the model may compute in another way than at the last comparison, apart from its adapter's values."""
        if self._plan is None:
            return False
        is_same = False
        with contextlib.suppress(RankError), together(self._info.settings.device):
            is_same = self._is_as_before(self._plan)
        return not from_every_rank(is_same)[0]

    def _is_as_before(self, plan: _Plan) -> bool:
        if plan.changes_base or not self._passes.takes_part:
            return False
        earlier = self._earlier
        base = self._runner(plan).run(0.0, earlier.base if earlier else None)
        if earlier is None or earlier.adapter_state != live_outputs.adapter_state(self._info.model):
            return False
        return distance(base, earlier.base) <= _UNCHANGED

    def _plan_for(self, choose_row: Callable[[], list[int]]) -> _Plan | None:
        if not self._info.settings.writes:
            return None
        record = self._record()
        reason = _why_not_compared(self._info, record)
        if reason:
            self._finish("not-compared", reason)
            return None
        assert record.compared_adapter is not None
        return _Plan(choose_row(), record.compared_adapter, _changes_base(self._info, record))

    def _run(self, plan: _Plan, weights: StateDict | None) -> None:
        """Call it within `together`. Each collective call on the way begins with the ranks' agreement."""
        saved = None
        if self._info.settings.writes:
            saved = self._save_adapter(plan, weights or self._gather())
        if not self._passes.takes_part:
            return

        runner = self._runner(plan)
        if plan.changes_base:
            live = LiveOutputs(runner.run(1.0), 1.0, None)
        else:
            live = runner.run_amplified(runner.run(0.0))
        if not self._info.settings.writes:
            return

        if saved is None:
            self._finish("not-compared", "the adapter could not be converted to one for the base model's files")
        elif not math.isfinite(distance(live.adapted, live.adapted)):
            self._finish("failed", "the live model gave values that are not finite")
        else:
            self._hand_over(plan, live, saved, in_32_bits=runner.in_32_bits)

    def _runner(self, plan: _Plan) -> LiveRunner:
        return LiveRunner(self._passes, self._info.model, plan.adapter, plan.ids)

    def _save_adapter(self, plan: _Plan, weights: StateDict) -> _SavedAdapter | None:
        model = self._info.model
        scratch = tempfile.TemporaryDirectory(prefix="servable-lora-")
        options: dict[str, Any] = {}
        if isinstance(model, PeftModel):
            options = {"selected_adapters": [plan.adapter], "save_embedding_layers": False}
        without_wrapping(model, "save_pretrained")(scratch.name, state_dict=dict(weights), **options)

        folder = Path(scratch.name, live_model.adapter_folders(model)[plan.adapter])
        if not plan.changes_base:
            return _SavedAdapter(scratch, folder)
        converted = read_in_servable_form(self._record(), folder, plan.adapter, None, {})[0].folder
        if converted == folder:
            return None
        return _SavedAdapter(scratch, converted)

    def _hand_over(self, plan: _Plan, live: LiveOutputs, saved: _SavedAdapter, *, in_32_bits: bool) -> None:
        model = self._info.model
        record = self._record()
        assert record.base_folder is not None
        settings = live_outputs.settings_of(model, in_32_bits=in_32_bits)
        if record.base and record.base.quantization:
            settings = settings._replace(quantized={})  # the files have the quantized values
        step = int(self._info.progress.global_step)
        job = Job(record.base_folder, saved.folder, record.config_changes or {}, settings, plan.ids, live, step)

        def run() -> JobResult:
            with saved.scratch:
                return worker().run(job)

        self.result = in_background(run)

        self._earlier = None
        adapter_state = live_outputs.adapter_state(model)
        if live.base and adapter_state and distance(live.adapted, live.base) > STRONG / 4:  # or it said little of LoRA
            self._earlier = _Earlier(live.base._replace(states={}), adapter_state)

    def _finish(self, result: Result, detail: str) -> None:
        self._earlier = None
        if self._info.settings.writes:
            self.result = futures.Future()
            self.result.set_result(JobResult(ForwardComparison(result, detail, int(self._info.progress.global_step))))


def _changes_base(info: RunInfo, record: RunRecord) -> bool:
    config = info.model.peft_config[record.compared_adapter or ""]
    trains_tokens = getattr(config, "trainable_token_indices", None)
    return bool(record.earlier or trains_tokens or changes_base(config.init_lora_weights))


def _why_not_compared(info: RunInfo, record: RunRecord) -> str | None:
    """Return the reason if this model is of a kind that cannot be built from its files one layer at a time."""
    model = info.model
    quantization = live_model.quantization(model)
    if record.task != "generate":
        return "the model does not generate text"
    if info.is_model_parallel:
        return "the computation is split between ranks"
    if record.base is None or record.base_folder is None:
        return "the base model's files are not on this machine"
    if record.compared_adapter is None:
        return "no adapter is both trained and active"
    if live_outputs.library_class(model) is None:
        return "the model's code is not that of transformers"

    config = model.peft_config[record.compared_adapter]
    is_in_8_bits = record.base.quantization and getattr(live_model.network(model), "is_loaded_in_8bit", False)
    if (
        quantization not in (None, "bitsandbytes")
        or record.base.quantization not in (None, "bitsandbytes")
        or is_in_8_bits
    ):
        return f"the base model is quantized with {quantization or record.base.quantization}"
    if config.init_lora_weights == "loftq" or (quantization and _changes_base(info, record)):
        return "the base weights were changed before they were quantized"
    if record.has_other_base_weights and not record.earlier:
        return "the base model's files hold other weights"

    is_resized = live_model.vocab_size(model) not in (None, record.base.vocab_size)
    if config.use_dora or config.modules_to_save or config.bias != "none" or is_resized:
        return "the adapter holds more than LoRA weights"
    return None
