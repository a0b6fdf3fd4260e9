"""What the writing ranks do when training has ended: complete manifests, write a merged model, finish uploads."""

import dataclasses
import subprocess
from functools import partial
from pathlib import Path

import msgspec
from safetensors.torch import load_file

from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.artifacts.evidence import Probe, Training
from servable_lora.artifacts.prompt_record import INITIAL_FOLDER
from servable_lora.artifacts.report import VERDICT_WORDS, AdapterReport
from servable_lora.artifacts.run_comparisons import ForwardComparison
from servable_lora.storage import atomic, temporary
from servable_lora.storage.free_names import NumberedNames
from servable_lora.storage.store import LocalStore
from servable_lora.text import shell_command
from servable_lora.training import live_model
from servable_lora.training.log import logger
from servable_lora.training.own_command import run_own_command
from servable_lora.training.run_state import RunState
from servable_lora.training.saving import manifests
from servable_lora.training.saving.conversion import read_as_saved
from servable_lora.training.smoke_scheduler import time_to_spare
from servable_lora.workflows.reading import Reader

MERGE_SECONDS = 2 * 3600


def revise_checkpoints(training: RunState) -> None:
    """Write the manifests again of the checkpoints whose forward pass has been judged otherwise since their save."""
    record = training.record
    revised = []
    for kept in training.history.checkpoints():
        place = kept.place
        if place is None or kept.training is None or kept.training.forward_pass is None:
            continue
        forward_pass = _result_for(kept.training, kept.training.forward_pass, record.forward_pass)
        if forward_pass is None:
            continue

        recorded = msgspec.structs.replace(
            kept.training, forward_pass=forward_pass, config_overrides=record.config_overrides
        )
        facts = dataclasses.replace(next(Reader().read(place)), training=recorded)
        checks = [check.in_folder(kept.folder) for check in record.checks_of(facts)]
        with atomic.keeping_times([kept.folder, *kept.parents]):
            saved = manifests.write(kept.name, checks, kept.parents, record.libraries)
        revised.append(saved._replace(export=kept.export))
        training.revise_checkpoint(revised[-1])
    if training.exports and revised:
        training.exports.update(revised)
        servable = [kept.export for kept in training.history.checkpoints() if kept.verdict == "servable"]
        if servable and servable[-1]:
            training.exports.point_latest_to(servable[-1])


def _result_for(saved: Training, then: ForwardComparison, now: ForwardComparison | None) -> ForwardComparison | None:
    """Return the result that now holds for a checkpoint, or None if the recorded one still does."""
    if now is None or now.result == then.result:
        return None
    if then.result == "failed" or saved.step >= now.step:
        return now
    if then.result == "same" and now.result == "differs" and saved.step > then.step:
        reason = f"the model changed in memory at some time between step {then.step} and step {now.step}"
        return ForwardComparison("failed", reason, now.step)
    return None


def keep_probe(training: RunState, probe: Probe | None) -> None:
    """Keep the final probe for the saves that follow.

    The checkpoint that has the final weights also gets it in its manifest, and can then be deployed.
    """
    probes = training.probes
    if probes is None:
        return
    probes.keep_final(probe, training.current_weights())
    if training.probes_checkpoints and not training.deployer:
        return  # each checkpoint has its own probe, so none needs to be read

    for saved in training.recent:
        trainers_folder = saved.parents[0] if saved.parents else saved.folder
        weights = trainers_folder / SAFETENSORS_FILE
        if saved.name != probes.adapter or not weights.is_file():
            continue
        has_final_weights = bool(probes.final(partial(load_file, weights)))
        if not has_final_weights:
            continue

        if not training.probes_checkpoints:
            saved = manifests.rewrite(saved, training.record.with_probe(saved.checks, probe))
            if training.exports:
                training.exports.update([saved])
        training.deploy(saved, is_checkpoint=False)


def finish_background(training: RunState) -> None:
    is_waiting = training.deployer and training.deployer.wants_final and not training.history.halted
    if is_waiting and training.info.settings.rank == 0:
        logger.info("The final adapter will be deployed when it is saved, with trainer.save_model().")
    training.wait_for_background(in_default_group=True)


def merge(training: RunState) -> None:
    """Save the final adapter to a hidden folder, and run `fix --merge` on that."""
    info = training.info
    record = training.record
    output = info.settings.output_dir.absolute()
    name = live_model.active_adapters(info.model)[0]
    out = output / NumberedNames("merged").free_name(LocalStore(output).exists)
    seconds = min(MERGE_SECONDS, time_to_spare(info.settings, in_default_group=True))
    weights = training.current_weights()
    if not weights:
        raise RuntimeError("the final adapter was not gathered")

    logger.info("Merging the adapter into the base model.")
    with temporary.hidden_folder(output) as hidden:
        info.model.save_pretrained(str(hidden), state_dict=weights)
        folder = hidden / live_model.adapter_folders(info.model)[name]
        checks = record.checks_of(read_as_saved(record, folder, name))
        manifests.write(name, checks, (), record.libraries)

        arguments = ["fix", str(folder), "--merge", f"--out={out}"]
        arguments += [f"--stack={path}" for path in record.earlier_paths]
        if name in record.initial_adapters:
            arguments.append(f"--initial-adapter={output / INITIAL_FOLDER / name}")
        try:
            report = run_own_command(arguments, seconds)
        except subprocess.TimeoutExpired:
            temporary.remove_abandoned(output)
            logger.error(
                "Merging took more than %.3g s. Run `servable-lora fix --merge` on the saved adapter.", seconds
            )
            return
    _log_merge(report.adapters[0], out)


def _log_merge(report: AdapterReport, out: Path) -> None:
    findings = "".join(f"\n  {finding.rule}: {finding.message} {finding.remedy}" for finding in report.findings)
    if report.serve:
        logger.info("The merged model is in %s. Serve it with: %s%s", out, shell_command(report.serve.argv), findings)
    elif out.exists():
        logger.warning("The merged model in %s is %s.%s", out, VERDICT_WORDS[report.verdict], findings)
    else:
        logger.error("No merged model was written.%s", findings)
