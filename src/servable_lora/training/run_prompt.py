"""A run's prompt: first as the trainer's template has it, and then as the real rows show it."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.base_model import stop_ids
from servable_lora.artifacts.manifest import read_manifest
from servable_lora.artifacts.prompt_record import SERVING_FOLDER, Prompt, ids_digest
from servable_lora.artifacts.run_comparisons import ImageComparison, RowComparison
from servable_lora.formats.chat_templates import CONVERSATIONS, PLAIN, Chat, with_own
from servable_lora.training import data_turns, prompt_setup, trained_prompt
from servable_lora.training.log import log_failure
from servable_lora.training.prompt_setup import PromptSetup
from servable_lora.training.rows.batches import Row
from servable_lora.training.rows.image_tokens import compare_images, image_token_id
from servable_lora.training.rows.row_comparison import DataKind, RowFindings, compare_rows
from servable_lora.training.run_info import RunInfo
from servable_lora.training.trained_prompt import Renderer, TrainedPrompt

_DATA_ROWS = 3


class RunPrompt:
    def __init__(
        self, info: RunInfo, base_folder: Path | None, chats: Sequence[Chat], *, generates: bool, **options: bool
    ) -> None:
        """`options` are those of `trained_prompt.record`."""
        self._info = info
        self._base_folder = base_folder
        self._chats = chats
        self._generates = generates
        self.prompt: Prompt | None = None
        self.files: dict[str, bytes] = {}
        self.rows: RowComparison | None = None
        self.images: ImageComparison | None = None

        self._renderer = info.renderer
        if self._renderer is None and base_folder and generates:  # the rows can still be read
            self._renderer = Renderer.of_tokenizer(prompt_setup.load_tokenizer(base_folder))
        self._expected: TrainedPrompt | None = None
        if self._renderer:
            with log_failure("record the trained prompt"):
                self._expected = trained_prompt.record(self._renderer, base_folder, chats, **options)
        self._use_expected()

    def compare(self, rows: Sequence[Row], *, has_trained: bool) -> None:
        """Compare the rows with the server's prompts, and change its template or its stop token if they need that."""
        if not self._generates:
            return
        setup = self._expected.setup if self._expected else None
        if setup is None:
            self.rows = RowComparison("not-compared", "the base model's tokenizer could not be loaded")
        elif self._info.is_model_parallel:
            self.rows = RowComparison("not-compared", "the computation is split between ranks")
        elif not has_trained:
            self.rows = RowComparison("failed", "this run has taken no step")
            self._take_from_checkpoint()
        elif not rows:
            self.rows = RowComparison("failed", "no batch showed token ids and which of them are in the loss")
        else:
            self.rows = RowComparison("failed", "an error occurred, which is in the log of the run")
            self._compare(rows, setup)

    def _take_from_checkpoint(self) -> None:
        """Use the results of the checkpoint from which a finished run was resumed, as when a job is queued again."""
        folder = self._info.settings.output_dir / f"checkpoint-{self._info.progress.global_step}"
        manifest = read_manifest(folder)
        if manifest is None or manifest.training is None:
            return
        served = folder / manifest.adapter_path
        names = [name for name in manifest.files if name.startswith(f"{SERVING_FOLDER}/")]
        self.files = {name: (served / name).read_bytes() for name in names}
        self.prompt = manifest.prompt
        self.rows = manifest.training.rows
        self.images = manifest.training.images

    def _use_expected(self) -> None:
        """A trainer without a tokenizer gets no record, unless the rows need a flag."""
        self.prompt = None
        self.files = {}
        if self._expected and self._info.renderer:
            self.prompt = self._expected.prompt
            self.files = self._expected.files

    def _compare(self, rows: Sequence[Row], setup: PromptSetup) -> None:
        assert self._expected is not None
        assert self._renderer is not None
        assert self._base_folder is not None
        expected = self._expected.prompt
        known_stops = (setup.tokenizer.eos_token_id, expected.stop_token_id, *stop_ids(self._base_folder))
        stops = {token for token in known_stops if token is not None}
        templates = [self._expected.base_template, self._renderer.saved_template]
        found = compare_rows(rows, setup, stops, self._data_kind(), [each for each in templates if each])

        self._use_expected()
        needs_repair = found.repair is not None or found.end_token not in (None, *stops)
        if self.prompt or needs_repair:
            self.prompt = _with_kind_of_rows(expected, found.comparison)
        if needs_repair:
            self._repair(found, setup)
        self._compare_images(rows)
        self.rows = found.comparison

    def _data_kind(self) -> DataKind:
        assert self._renderer is not None
        examples = data_turns.first_rows(self._renderer.dataset, _DATA_ROWS)
        has_known_template = self._renderer.own is not None or self._renderer.is_from_framework
        return DataKind(
            generates_answers=self._info.settings.generates_answers,
            has_whole_prompts=any(isinstance(row.get("prompt"), str) for row in examples),
            has_no_system_turns=not has_known_template and data_turns.has_no_system_turns(examples),
            field_values=data_turns.field_values(examples),
            is_readable=bool(examples),
            token_counts=data_turns.token_counts(self._renderer.dataset),
        )

    def _repair(self, found: RowFindings, setup: PromptSetup) -> None:
        assert self.prompt is not None
        assert self._base_folder is not None
        prompt = self.prompt
        if found.end_token is not None:
            stop_token = setup.tokenizer.convert_ids_to_tokens(found.end_token)
            prompt = msgspec.structs.replace(prompt, stop_token=stop_token, stop_token_id=found.end_token)

        if found.repair:
            setup = setup.with_template(found.repair.template)
            prompt = self._rendered_with(setup, prompt, is_new=found.repair.frames is not None)
            prompt = msgspec.structs.replace(prompt, derived_because=found.repair.reason)
        flags, self.files = prompt_setup.serving_files(setup, self._base_folder, prompt.stop_token_id)
        self.prompt = msgspec.structs.replace(prompt, flags=flags)

    def _rendered_with(self, setup: PromptSetup, prompt: Prompt, *, is_new: bool) -> Prompt:
        """Record the fixed conversations as this template renders them. It is now the best account of training."""
        ids = [setup.render(chat) for chat in with_own(self._chats).values()]
        prompt = msgspec.structs.replace(
            prompt,
            token_ids=tuple(ids[: len(CONVERSATIONS)]),
            chats_sha256=tuple(ids_digest(own) if own else None for own in ids[len(CONVERSATIONS) :]),
            saved_template_agrees=prompt.chat_template_sha256 is None,
            base_template_agrees=False,
        )
        if not is_new:
            return prompt

        # How it renders anything but one question is a guess, to which no other server is held.
        guessed = tuple(name for name in CONVERSATIONS if name != PLAIN[0])
        in_data = {name: name not in guessed for name in CONVERSATIONS}
        return msgspec.structs.replace(prompt, unmatched=guessed, in_data=dict(in_data), date=None)

    def _compare_images(self, rows: Sequence[Row]) -> None:
        assert self._renderer is not None
        assert self._base_folder is not None
        token = image_token_id(self._info.model.config)
        if self.images or token is None or not any(token in row.ids for row in rows):
            return
        if not any(self._base_folder.glob("*processor_config.json")):
            return
        self.images = ImageComparison("failed", "an error occurred, which is in the log of the run")
        with log_failure("compare the number of image tokens"):
            self.images = compare_images(self._renderer, token, self._base_folder)


def _with_kind_of_rows(prompt: Prompt, rows: RowComparison) -> Prompt:
    """Correct what a search of the data set has concluded about prompts, which it knows only in the template's form."""
    if rows.result != "same" or rows.is_plain_text or not prompt.is_plain_text:
        return prompt
    return msgspec.structs.replace(prompt, in_data=prompt.in_data | {PLAIN[0]: True})
