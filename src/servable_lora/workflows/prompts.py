"""Comparing the tokenizer, chat template and stop token of training with those that the server will use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import stop_ids
from servable_lora.artifacts.prompt_record import (
    FLAG_PATHS,
    SERVING_FOLDER,
    PromptComparison,
    PromptFlag,
    PromptOptions,
)
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError
from servable_lora.formats import chat_templates
from servable_lora.formats.small_files import read_small
from servable_lora.formats.tokenizer_files import Tokenizer, read_tokenizer, read_vocabulary, template_digest
from servable_lora.storage import hub
from servable_lora.text import some


class _Files(NamedTuple):
    folder: Path
    tokenizer: Tokenizer


def has_other_prompt_files(check: Check) -> bool:
    """Whether the base model's tokenizer, template or stop tokens are not those that it had in training."""
    return _has_other_template(check) or _has_other_tokenizer(check)


def _has_other_template(check: Check) -> bool:
    bases = (each for each in (check.base, check.recorded_base) if each)
    return len({(base.chat_templates, base.eos_token, base.stop_ids) for base in bases}) > 1


def _has_other_tokenizer(check: Check) -> bool:
    return len({base.tokenizer_sha256 for base in (check.base, check.recorded_base) if base} - {None}) > 1


def with_prompts(check: Check) -> Check:
    check = _with_served_template(_with_comparison(check))
    if check.second:
        check = _with_served_template(_with_comparison(check.swapped())).swapped()
    return check


def _with_served_template(check: Check) -> Check:
    """Look at the template and the tokenizer that the server gets, whatever training used."""
    if check.base is None or check.is_merged or not check.task.depends_on("--chat-template"):
        return check
    options = check.target.prompt_options or _as_printed(check)
    is_recorded = check.prompt is not None and check.target.prompt_options is None  # training has rendered it
    if not check.scores_before_eos and (is_recorded or not (options.chat_template or options.tokenizer)):
        return check

    prompts = check.prompts
    with contextlib.suppress(ReadError):  # the comparison reports what is not on this machine
        served = (
            _given(options.tokenizer) if options.tokenizer else _read(local_folder(check.base.id, check.base.revision))
        )
        template = _template(options.chat_template) or (served.tokenizer.template if served else None)
        if template:
            prompts = prompts._replace(syntax_error=chat_templates.syntax_error(template))
        if served and check.scores_before_eos:
            prompts = _with_final_eos(prompts, check, served, template)
    return check.updated(prompts=prompts)


def _with_final_eos(prompts: PromptComparison, check: Check, served: _Files, template: str | None) -> PromptComparison:
    trained = check.prompt or check.adapter.tokenizer
    if trained is None or trained.eos_token is None:
        return prompts
    vocabulary = read_vocabulary(served.folder)
    prompts = prompts._replace(appends_eos=vocabulary is not None and vocabulary.appended == trained.eos_token)
    if template is None:
        return prompts
    shorter = chat_templates.without_final(template, trained.eos_token)
    variables = {**served.tokenizer.special_tokens, "add_generation_prompt": False}
    chats = [{"messages": [chat_templates.QUESTION, chat_templates.ANSWER]}]
    if chat_templates.render(template, variables, chats) == chat_templates.render(shorter, variables, chats):
        return prompts
    return prompts._replace(scoring_template=shorter)


def _as_printed(check: Check) -> PromptOptions:
    """Those of the serve command."""
    needed = {need.flag: str(check.folder / need.path) for need in check.prompt_needs if need.path}
    return PromptOptions(needed.get("--tokenizer"), needed.get("--chat-template"), needed.get("--generation-config"))


def _with_comparison(check: Check) -> Check:
    base, record, options = check.base, check.prompt, check.target.prompt_options
    if base is None or check.is_merged:
        return check
    check = check.updated(prompts=PromptComparison())
    has_changed = has_other_prompt_files(check)
    if not (options or has_changed or (check.adapter.tokenizer and not record)):
        return check
    own = _read(local_folder(base.id, base.revision))
    saved = _Files(check.folder, check.adapter.tokenizer) if check.adapter.tokenizer else None
    check = check.updated(prompts=PromptComparison(bool(not record and saved and own and _other_tokens(saved, own))))
    if options is None and not has_changed:  # the serve command has whatever is needed
        return check
    options = options or _as_printed(check)
    differences, unchecked = [], [f"the effect of {flag} is not known" for flag in options.unchecked]
    try:
        for difference in _Comparison(check, options, own, saved, has_changed).differences():
            differences.append(difference)
    except ReadError as error:
        unchecked.append(str(error))
    relevant = tuple(each for each in differences if check.task.depends_on(each[0]))
    return check.updated(prompts=check.prompts._replace(differences=relevant, unchecked=tuple(unchecked)))


class _Comparison(NamedTuple):
    check: Check
    options: PromptOptions
    base: _Files | None
    saved: _Files | None
    base_has_changed: bool

    def differences(self) -> Iterator[tuple[PromptFlag, str]]:
        """Raises `ReadError` for what cannot be compared."""
        check, options, record = self.check, self.options, self.check.prompt
        is_unmatched = record is not None and record.lacks_template
        if (
            options._replace(unchecked=()) == PromptOptions()
            and not self.base_has_changed
            and (record or self.base is None)
        ):
            yield from ((need.flag, need.reason) for need in check.prompt_needs)
            if is_unmatched:
                yield "--chat-template", "The base model's chat template gives other tokens than training used."
            return
        served = self.base if options.tokenizer in (None, check.base and check.base.id) else _given(options.tokenizer)
        trained = self._trained_tokenizer()
        if served is None or trained is None:
            raise ReadError("the base model's tokenizer is not on this machine")
        if _other_tokens(trained, served):
            yield "--tokenizer", "The server's tokenizer has other tokens than training's."
        elif record and record.needs_own_tokenizer and served.tokenizer.sha256 != trained.tokenizer.sha256:
            yield "--tokenizer", "The server's tokenizer makes other token ids of a text than training did."
        if stop := self._missed_stop_token(served):
            yield "--generation-config", f"Training ended answers with {stop}, and the server does not stop there."
        if is_unmatched and check.task.depends_on("--chat-template"):
            raise ReadError("training used no chat template that the server's could be compared with")
        if check.task.depends_on("--chat-template") and (names := self._other_prompts(trained, served)):
            yield (
                "--chat-template",
                f"The server's chat template gives another prompt than training's for {some(names)}.",
            )
        known = [trained, *([self.base] if self.base and not _has_other_tokenizer(check) else [])]
        if served not in known and _steps(served) not in map(_steps, known):
            raise ReadError("the server's tokenizer may split text in another way than training's")

    def _trained_tokenizer(self) -> _Files | None:
        record, saved = self.check.prompt, self.saved if self.saved and self.saved.tokenizer.has_vocabulary else None
        if record and "--tokenizer" in record.flags:
            return _read(self.check.folder / SERVING_FOLDER)
        if not _has_other_tokenizer(self.check):
            return self.base if record else saved or self.base
        if saved is None:
            raise ReadError("the base model has another tokenizer.json than in training, and the adapter has no copy")
        return saved

    def _missed_stop_token(self, served: _Files) -> str | None:
        check, given = self.check, self.options.generation_config
        assert check.base is not None
        if given and not os.path.isdir(given):  # noqa: PTH112
            raise ReadError(f"the folder {given} (--generation-config) is not on this machine")
        stop = check.prompt.stop_token if check.prompt else self.saved and self.saved.tokenizer.eos_token
        stop, stops = stop or check.base.eos_token, stop_ids(Path(given)) if given else check.base.stop_ids
        is_missed = served.tokenizer.eos_token not in (None, stop) and served.tokenizer.added_tokens.get(
            stop or ""
        ) not in (*stops, *self.options.stop_ids)
        return stop if is_missed else None

    def _other_prompts(self, trained: _Files, served: _Files) -> list[str]:
        check, options, record = self.check, self.options, self.check.prompt
        ours, theirs = self._trained_template(trained), _template(options.chat_template) or served.tokenizer.template
        tokens = (self.saved if self.saved and not record else trained).tokenizer.special_tokens
        variables = {**served.tokenizer.special_tokens, **options.variables}
        if ours is None:
            return []
        differing = {name for name in {*tokens, *variables} if tokens.get(name) != variables.get(name) and name in ours}
        if template_digest(ours) == template_digest(theirs or "") and not differing:
            return []
        chats = chat_templates.with_own(check.chats)
        wanted = chat_templates.render(ours, {**served.tokenizer.special_tokens, **tokens}, list(chats.values()))
        got = chat_templates.render(theirs or "", variables, list(chats.values()))
        names = [name for name, a, b in zip(chats, wanted, got, strict=True) if a and a != b]
        if not any(wanted):
            raise ReadError("the chat template of training could not be rendered")
        if names and not (record or (self.saved and self.saved.tokenizer.template)):
            raise ReadError(
                f"the server's chat template gives other prompts than the base model's for {some(names)}, and no file "
                "shows which one training used"
            )
        unmatched = set(record.unmatched if record else ())
        differing_now = [name for name in names if name not in unmatched]
        if differing_now:
            return differing_now
        if record and any(name in unmatched and record.data_has(name) is not False for name in names):
            raise ReadError(f"no chat template is known to give the prompts of training for {some(names)}")
        if record and not names and len(record.chats_sha256) > len(check.chats):
            raise ReadError("the server has another chat template, and the manifest has only hashes of your chats")
        return []

    def _trained_template(self, trained: _Files) -> str | None:
        """One that renders as training did."""
        record, saved = self.check.prompt, self.saved and self.saved.tokenizer.template
        if record is None:
            return saved or trained.tokenizer.template or (self.base and self.base.tokenizer.template) or None
        if "--chat-template" in record.flags:
            return _template(str(self.check.folder / FLAG_PATHS["--chat-template"]))
        if not any(record.token_ids):
            return None
        if record.base_template_agrees and "--tokenizer" in record.flags:
            return trained.tokenizer.template
        if record.base_template_agrees and not _has_other_template(self.check):
            return (self.base or trained).tokenizer.template
        if saved and record.saved_template_agrees:
            return saved
        raise ReadError("the chat template of training is not among the files")


def _read(folder: Path | None) -> _Files | None:
    tokenizer = read_tokenizer(folder) if folder else None
    return _Files(folder, tokenizer) if folder and tokenizer and not tokenizer.error else None


def _given(name: str | None) -> _Files:
    assert name is not None
    if found := _read(Path(name) if os.path.isdir(name) else hub.cached(name, None, "tokenizer_config.json")):  # noqa: PTH112
        return found
    raise ReadError(f"the tokenizer {name} (--tokenizer) is not on this machine, or cannot be read")


def _template(given: str | None) -> str | None:
    """The flag takes a file or the template itself (vllm/entrypoints/chat_utils.py, `_load_chat_template`)."""
    if given is None or (not os.path.isfile(given) and any(character in given for character in "{}\n")):  # noqa: PTH113
        return given
    if not os.path.isfile(given):  # noqa: PTH113
        raise ReadError(f"the file {given} (--chat-template) is not on this machine")
    return read_small(Path(given)).decode(errors="replace") or " "


def _other_tokens(trained: _Files, served: _Files) -> bool:
    """A padding token that training added is in no prompt."""
    if trained.folder == served.folder:
        return False
    special = trained.tokenizer.special_tokens
    padding = {special.get("pad_token")} - {special.get("eos_token"), special.get("bos_token")}
    ours, theirs = (
        {t: n for t, n in each.tokenizer.added_tokens.items() if t not in padding} for each in (trained, served)
    )
    if (a := read_vocabulary(trained.folder)) and (b := read_vocabulary(served.folder)):
        return a.ids | ours != b.ids | theirs
    return bool(theirs) and any(
        theirs.get(token, n) != n or n >= (served.tokenizer.token_count or 0) for token, n in ours.items()
    )


def _steps(files: _Files) -> str:
    vocabulary = read_vocabulary(files.folder)
    return vocabulary.steps if vocabulary else os.path.realpath(files.folder)
