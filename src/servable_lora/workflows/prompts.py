"""Comparing the tokenizer, chat template and stop token of training with those that the server will use."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import BaseModel, stop_ids
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.prompt_record import (
    FLAG_PATHS,
    SERVING_FOLDER,
    PromptComparison,
    PromptFlag,
    PromptOptions,
)
from servable_lora.errors import ReadError
from servable_lora.formats import chat_templates
from servable_lora.formats.small_files import read_small
from servable_lora.formats.tokenizer_files import Tokenizer, read_tokenizer, read_vocabulary, template_digest
from servable_lora.rules import Check
from servable_lora.storage import hub
from servable_lora.text import some


class _Files(NamedTuple):
    folder: Path
    tokenizer: Tokenizer


def with_prompts_compared(check: Check) -> Check:
    if check.base is None or check.facts.is_merged:
        return check
    check = _with_differences(check.with_prompts(PromptComparison()), check.base)
    return _with_tokenizer_format(_with_served_template(check))


def has_other_prompt_files(facts: AdapterFacts) -> bool:
    """Whether the base model's tokenizer, template or stop tokens are not those that it had in training."""
    return _has_other_template(facts) or _has_other_tokenizer(facts)


def _has_other_template(facts: AdapterFacts) -> bool:
    now = facts.base
    then = facts.recorded_base
    if now is None or then is None:
        return False
    return (now.chat_templates, now.eos_token, now.stop_ids) != (then.chat_templates, then.eos_token, then.stop_ids)


def _has_other_tokenizer(facts: AdapterFacts) -> bool:
    hashes = {base.tokenizer_sha256 for base in (facts.base, facts.recorded_base) if base}
    return len(hashes - {None}) > 1


def _with_differences(check: Check, base: BaseModel) -> Check:
    record = check.facts.prompt
    options = check.engine.prompt_options
    has_changed = has_other_prompt_files(check.facts)
    has_only_saved_tokenizer = check.adapter.tokenizer is not None and record is None
    if not (options or has_changed or has_only_saved_tokenizer):
        return check

    own = _read(local_folder(base.id, base.revision))
    saved = None
    if check.adapter.tokenizer:
        saved = _Files(check.folder, check.adapter.tokenizer)
    if record is None and saved and own and _other_tokens(saved, own):
        check = check.with_prompts(PromptComparison(other_vocabulary=True))
    if options is None and not has_changed:  # the serve command has whatever is needed
        return check

    options = options or _as_printed(check)
    differences = []
    unchecked = [f"the effect of {flag} is not known" for flag in options.unchecked]
    try:
        comparison = _Comparison(check, options, own, saved, has_changed)
        for flag, reason in comparison.differences():
            if check.server_needs(flag):
                differences.append((flag, reason))
    except ReadError as error:
        unchecked.append(str(error))
    prompts = check.evidence.prompts._replace(differences=tuple(differences), unchecked=tuple(unchecked))
    return check.with_prompts(prompts)


def _with_served_template(check: Check) -> Check:
    """Look at the template and the tokenizer that the server gets, whatever training used."""
    assert check.base is not None
    if not check.server_needs("--chat-template"):
        return check
    options = check.engine.prompt_options or _as_printed(check)
    training_rendered_it = check.facts.prompt is not None and check.engine.prompt_options is None
    gets_own_files = options.chat_template or options.tokenizer
    has_untried_files = gets_own_files and not training_rendered_it
    if not (has_untried_files or check.facts.scores_before_eos):
        return check

    prompts = check.evidence.prompts
    with contextlib.suppress(ReadError):  # the comparison reports what is not on this machine
        if options.tokenizer:
            served: _Files | None = _given(options.tokenizer)
        else:
            served = _read(local_folder(check.base.id, check.base.revision))
        template = _template(options.chat_template)
        if served and not template:
            template = served.tokenizer.template
        if template:
            prompts = prompts._replace(syntax_error=chat_templates.syntax_error(template))
        if served and check.facts.scores_before_eos:
            prompts = _with_final_eos(prompts, check, served, template)
    return check.with_prompts(prompts)


def _with_tokenizer_format(check: Check) -> Check:
    if not check.engine.needs_transformers_4:
        return check
    options = check.engine.prompt_options or _as_printed(check)
    if not options.tokenizer:
        return check

    is_too_new = False
    with contextlib.suppress(ReadError):  # the comparison reports what is not on this machine
        is_too_new = _given(options.tokenizer).tokenizer.needs_transformers_5
    return check.with_prompts(check.evidence.prompts._replace(tokenizer_needs_transformers_5=is_too_new))


def _with_final_eos(prompts: PromptComparison, check: Check, served: _Files, template: str | None) -> PromptComparison:
    """Note whether the server's tokenizer or template ends a text with the EOS that training did not score."""
    trained = check.facts.prompt or check.adapter.tokenizer
    if trained is None or trained.eos_token is None:
        return prompts

    vocabulary = read_vocabulary(served.folder)
    appends_eos = vocabulary is not None and vocabulary.appended == trained.eos_token
    prompts = prompts._replace(appends_eos=appends_eos)
    if template is None:
        return prompts

    shorter = chat_templates.without_final(template, trained.eos_token)
    variables = {**served.tokenizer.special_tokens, "add_generation_prompt": False}
    chats = [{"messages": [chat_templates.QUESTION, chat_templates.ANSWER]}]
    if chat_templates.render(template, variables, chats) == chat_templates.render(shorter, variables, chats):
        return prompts
    return prompts._replace(scoring_template=shorter)


def _as_printed(check: Check) -> PromptOptions:
    """Return the options that the serve command has."""
    needed = {need.flag: str(check.folder / need.path) for need in check.prompt_needs if need.path}
    return PromptOptions(needed.get("--tokenizer"), needed.get("--chat-template"), needed.get("--generation-config"))


class _Comparison(NamedTuple):
    check: Check
    options: PromptOptions
    base: _Files | None
    saved: _Files | None
    base_has_changed: bool

    def differences(self) -> Iterator[tuple[PromptFlag, str]]:
        """Yield each flag that the server needs, with the reason. Raises `ReadError` for what cannot be compared."""
        check = self.check
        record = check.facts.prompt
        lacks_template = record is not None and record.lacks_template
        uses_base_files = self.options._replace(unchecked=()) == PromptOptions() and not self.base_has_changed
        if uses_base_files and (record or self.base is None):  # which have been compared already
            for need in check.prompt_needs:
                yield need.flag, need.reason
            if lacks_template:
                yield "--chat-template", "The base model's chat template gives other tokens than training used."
            return

        served = self._served_tokenizer()
        trained = self._trained_tokenizer()
        if served is None or trained is None:
            raise ReadError("the base model's tokenizer is not on this machine")
        if _other_tokens(trained, served):
            yield "--tokenizer", "The server's tokenizer has other tokens than training's."
        elif record and record.needs_own_tokenizer and served.tokenizer.sha256 != trained.tokenizer.sha256:
            yield "--tokenizer", "The server's tokenizer makes other token ids of a text than training did."

        stop = self._missed_stop_token(served)
        if stop:
            yield "--generation-config", f"Training ended answers with {stop}, and the server does not stop there."

        if check.server_needs("--chat-template"):
            if lacks_template:
                raise ReadError("training used no chat template that the server's could be compared with")
            names = self._other_prompts(trained, served)
            if names:
                reason = f"The server's chat template gives another prompt than training's for {some(names)}."
                yield "--chat-template", reason

        known = [trained]
        if self.base and not _has_other_tokenizer(check.facts):
            known.append(self.base)
        if served not in known and _steps(served) not in map(_steps, known):
            raise ReadError("the server's tokenizer may split text in another way than training's")

    def _served_tokenizer(self) -> _Files | None:
        assert self.check.base is not None
        if self.options.tokenizer is None or self.options.tokenizer == self.check.base.id:
            return self.base
        return _given(self.options.tokenizer)

    def _trained_tokenizer(self) -> _Files | None:
        record = self.check.facts.prompt
        if record and "--tokenizer" in record.flags:
            return _read(self.check.folder / SERVING_FOLDER)

        saved = None
        if self.saved and self.saved.tokenizer.has_vocabulary:
            saved = self.saved
        if _has_other_tokenizer(self.check.facts):
            if saved is None:
                raise ReadError(
                    "the base model has another tokenizer.json than in training, and the adapter has no copy"
                )
            return saved
        if record:
            return self.base
        return saved or self.base

    def _missed_stop_token(self, served: _Files) -> str | None:
        """Return the token with which training ended an answer, if the server does not stop there."""
        base = self.check.base
        assert base is not None
        given = self.options.generation_config
        if given and not os.path.isdir(given):  # noqa: PTH112
            raise ReadError(f"the folder {given} (--generation-config) is not on this machine")
        stops: Sequence[int] = base.stop_ids
        if given:
            stops = stop_ids(Path(given))

        stop = None
        if self.check.facts.prompt:
            stop = self.check.facts.prompt.stop_token
        elif self.saved:
            stop = self.saved.tokenizer.eos_token
        stop = stop or base.eos_token

        if served.tokenizer.eos_token in (None, stop):
            return None
        stop_id = served.tokenizer.added_tokens.get(stop or "")
        if stop_id in (*stops, *self.options.stop_ids):
            return None
        return stop

    def _other_prompts(self, trained: _Files, served: _Files) -> list[str]:
        """Return the names of the conversations that the server renders in another way."""
        record = self.check.facts.prompt
        ours = self._trained_template(trained)
        theirs = _template(self.options.chat_template) or served.tokenizer.template or ""
        if ours is None:
            return []

        tokens = trained.tokenizer.special_tokens
        if self.saved and not record:
            tokens = self.saved.tokenizer.special_tokens
        variables = {**served.tokenizer.special_tokens, **self.options.variables}
        used = (name for name in {*tokens, *variables} if name in ours)
        has_same_variables = all(tokens.get(name) == variables.get(name) for name in used)
        if template_digest(ours) == template_digest(theirs) and has_same_variables:
            return []

        chats = chat_templates.with_own(self.check.facts.chats)
        wanted = chat_templates.render(ours, {**served.tokenizer.special_tokens, **tokens}, list(chats.values()))
        got = chat_templates.render(theirs, variables, list(chats.values()))
        if not any(wanted):
            raise ReadError("the chat template of training could not be rendered")

        names = []
        for name, trained_prompt, served_prompt in zip(chats, wanted, got, strict=True):
            if trained_prompt and trained_prompt != served_prompt:
                names.append(name)
        return self._known_to_differ(names)

    def _known_to_differ(self, names: list[str]) -> list[str]:
        """Keep the conversations whose prompt in training is known. Raises `ReadError` if only others are left."""
        record = self.check.facts.prompt
        if record is None:
            if names and not (self.saved and self.saved.tokenizer.template):
                raise ReadError(
                    f"the server's chat template gives other prompts than the base model's for {some(names)}, and no "
                    "file shows which one training used"
                )
            return names

        differing = [name for name in names if name not in record.unmatched]
        if differing:
            return differing
        if any(record.data_has(name) is not False for name in names):
            raise ReadError(f"no chat template is known to give the prompts of training for {some(names)}")
        if not names and len(record.chats_sha256) > len(self.check.facts.chats):
            raise ReadError("the server has another chat template, and the manifest has only hashes of your chats")
        return []

    def _trained_template(self, trained: _Files) -> str | None:
        """Return a template that renders as training did."""
        record = self.check.facts.prompt
        saved = self.saved.tokenizer.template if self.saved else None
        if record is None:
            for files in (self.saved, trained, self.base):
                if files and files.tokenizer.template:
                    return files.tokenizer.template
            return None

        if "--chat-template" in record.flags:
            return _template(str(self.check.folder / FLAG_PATHS["--chat-template"]))
        if not any(record.token_ids):
            return None
        if record.base_template_agrees and "--tokenizer" in record.flags:
            return trained.tokenizer.template
        if record.base_template_agrees and not _has_other_template(self.check.facts):
            return (self.base or trained).tokenizer.template
        if saved and record.saved_template_agrees:
            return saved
        raise ReadError("the chat template of training is not among the files")


def _read(folder: Path | None) -> _Files | None:
    if folder is None:
        return None
    tokenizer = read_tokenizer(folder)
    if tokenizer is None or tokenizer.error:
        return None
    return _Files(folder, tokenizer)


def _given(name: str) -> _Files:
    """Read the tokenizer that a flag names, by its folder or its Hub id."""
    folder: Path | None
    if os.path.isdir(name):  # noqa: PTH112
        folder = Path(name)
    else:
        folder = hub.cached(name, None, "tokenizer_config.json")

    files = _read(folder)
    if files is None:
        raise ReadError(f"the tokenizer {name} (--tokenizer) is not on this machine, or cannot be read")
    return files


def _template(given: str | None) -> str | None:
    """Return the template that a value of `--chat-template` stands for.

    The flag takes a file or the template itself (vllm/entrypoints/chat_utils.py, `_load_chat_template`).
    """
    if given is None:
        return None
    if os.path.isfile(given):  # noqa: PTH113
        return read_small(Path(given)).decode(errors="replace") or " "
    if any(character in given for character in "{}\n"):
        return given
    raise ReadError(f"the file {given} (--chat-template) is not on this machine")


def _other_tokens(trained: _Files, served: _Files) -> bool:
    """Whether some token has another id. A padding token that training added is in no prompt, and does not count."""
    if trained.folder == served.folder:
        return False

    special = trained.tokenizer.special_tokens
    padding = {special.get("pad_token")} - {special.get("eos_token"), special.get("bos_token")}
    ours = {token: number for token, number in trained.tokenizer.added_tokens.items() if token not in padding}
    theirs = {token: number for token, number in served.tokenizer.added_tokens.items() if token not in padding}

    our_vocabulary = read_vocabulary(trained.folder)
    if our_vocabulary:
        their_vocabulary = read_vocabulary(served.folder)
        if their_vocabulary:
            return (our_vocabulary.ids | ours) != (their_vocabulary.ids | theirs)

    if not theirs:
        return False
    size = served.tokenizer.token_count or 0
    return any(theirs.get(token, number) != number or number >= size for token, number in ours.items())


def _steps(files: _Files) -> str:
    """Return a value that is the same for two tokenizers that split text alike."""
    vocabulary = read_vocabulary(files.folder)
    if vocabulary:
        return vocabulary.steps
    return os.path.realpath(files.folder)
