"""One `vllm serve` command for several adapters."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from servable_lora import pipeline, reading
from servable_lora.discovery import locate_last
from servable_lora.errors import UsageError
from servable_lora.model.prompt import FLAG_PATHS
from servable_lora.model.weights import digest
from servable_lora.pipeline import Subject
from servable_lora.report import Report
from servable_lora.target.command import Module, combined, serve_command
from servable_lora.target.flags import parse_flags, secrets_in
from servable_lora.target.server import Wish


class Plan(NamedTuple):
    report: Report
    names: Sequence[str] = ()
    argv: Sequence[str] = ()
    """Empty unless the adapters are at least not known to be broken."""
    shown: Sequence[str] = ()
    """The same, without keys and tokens."""


def plan(
    adapters: Sequence[str],
    more: Sequence[str],
    base: str | None,
    vllm: str | None,
    progress: reading.NamedProgress | None = None,
) -> Plan:
    """`adapters` are `[NAME=]PATH`, and `more` are the user's own flags, which come last and so win."""
    if not adapters:
        raise UsageError("Name an adapter before vLLM's flags.")
    own, wish = parse_flags(shlex.join(more)).argv, Wish.of(vllm, None)
    entries = [_split(word) for word in adapters]
    found, bases = [(path, [locate_last(path, or_checkpoint=True)]) for _, path in entries], reading.Bases(base)
    subjects = [subject for path, last in found for subject in reading.read_found(path, last, bases, wish, progress)]
    report = Report(tuple(map(pipeline.assess, subjects)))
    if merged := next((each for each in subjects if each.case.is_merged), None):
        command = shlex.join(pipeline.command(merged).argv)
        raise UsageError(f"{merged.folder} is a merged model, which needs no LoRA flags. Run: {command}")
    model = subjects[0].case.base
    if report.verdict == "unservable" or model is None or not all(each.case.base for each in subjects):
        return Plan(report)

    _check_one_base(subjects)
    modules = _modules(subjects, [name for name, _ in entries])
    flags = [*combined([each.case.needs for each in subjects]).flags(""), *_prompt_flags(subjects, own), *own]
    # Judge again for exactly this server: the user's flags, or another adapter's, may not suit.
    target = dataclasses.replace(subjects[0].case.target, flags=parse_flags(shlex.join(flags)))
    report = Report(tuple(pipeline.assess(each.having(target=target)) for each in subjects))
    if report.verdict == "unservable":
        return Plan(report)
    shown = serve_command(model, flags, modules)
    return Plan(report, [module.name for module in modules], [*shown, *secrets_in(more)], shown)


def _split(word: str) -> tuple[str | None, str]:
    name, equals, path = word.partition("=")
    return (name, path) if equals and name and "/" not in name and not os.path.lexists(word) else (None, word)


def _check_one_base(subjects: Sequence[Subject]) -> None:
    bases = {
        (os.path.realpath(base.id) if os.path.isabs(base.id) else base.id, base.revision)  # noqa: PTH117
        for base in (each.case.base for each in subjects)
        if base
    }
    if len(bases) > 1:
        names = ", ".join(sorted(f"{name} at {revision}" if revision else name for name, revision in bases))
        raise UsageError(
            f"One server has one base, and these adapters have {names}. If they are the same, give --base."
        )


def _modules(subjects: Sequence[Subject], names: Sequence[str | None]) -> list[Module]:
    modules = [each.module() for each in subjects]
    modules = [module._replace(name=name or module.name) for module, name in zip(modules, names, strict=True)]
    taken = [module.name for module in modules]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        raise UsageError(f"Two adapters would be called {twice}. Name them: NAME=PATH.")
    return modules


def _prompt_flags(subjects: Sequence[Subject], own: Sequence[str]) -> list[str]:
    """These apply to the whole server, so every adapter must want the same."""
    flags = []
    for flag in (flag for flag in FLAG_PATHS if flag not in own):
        paths = [
            next(
                (
                    each.folder.absolute() / need.path
                    for need in each.case.prompt_needs
                    if need.flag == flag and need.path
                ),
                None,
            )
            for each in subjects
        ]
        files = {
            "--tokenizer": ["tokenizer.json", "tokenizer_config.json"],
            "--generation-config": ["generation_config.json"],
        }
        contents = {
            path and tuple(digest(path / name) for name in files.get(flag, [""]) if (path / name).is_file())
            for path in paths
        }
        if len(contents) > 1:
            raise UsageError(
                f"These adapters need different values of {flag}, and a server has one. "
                f"Serve them apart, or choose it yourself: -- {flag} PATH."
            )
        flags += [flag, str(paths[0])] if paths[0] else []
    return flags
