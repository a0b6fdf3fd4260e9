"""What the writing ranks do when training has ended: keep the probe, write a merged model, and finish uploads."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.artifacts.evidence import Probe
from servable_lora.artifacts.prompt_record import INITIAL_FOLDER
from servable_lora.artifacts.report import VERDICT_WORDS
from servable_lora.storage import temporary
from servable_lora.text import shell_command
from servable_lora.training import live_model
from servable_lora.training.log import logger
from servable_lora.training.saving import manifests
from servable_lora.training.saving.conversion import read_as_saved
from servable_lora.training.smoke_scheduler import time_to_spare
from servable_lora.training.training_run import TrainingRun

MERGE_SECONDS = 2 * 3600


def keep_probe(training: TrainingRun, probe: Probe | None) -> None:
    """For the saves that follow, and in the checkpoint that has the final weights, which can then be deployed."""
    if (probes := training.probes) is None:
        return
    probes.keep_final(probe, training.current_weights())
    if training.probes_checkpoints and not training.deployer:  # each has its own, so none needs to be read
        return
    for old in training.recent:
        weights = next(iter(old.parents), old.check.folder) / SAFETENSORS_FILE
        if old.name == probes.adapter and weights.is_file() and probes.final(partial(load_file, weights)):
            if not training.probes_checkpoints:
                old = manifests.rewrite(old, training.record.with_probe(old.check, probe))
                if training.exports:
                    training.exports.update([old])
            training.deploy(old, is_checkpoint=False)


def finish_background(training: TrainingRun) -> None:
    is_waiting = training.deployer and training.deployer.wants_final and not training.history.halted
    if is_waiting and training.info.args.process_index == 0:
        logger.info("The final adapter will be deployed when it is saved, with trainer.save_model().")
    training.wait_for_background(in_default_group=True)


def merge(training: TrainingRun) -> None:
    """`fix --merge` runs in a process of its own, which can be stopped, and whose memory is not the trainer's."""
    info, record = training.info, training.record
    output, name = Path(info.args.output_dir).absolute(), live_model.active_adapters(info.model)[0]
    names = itertools.chain(["merged"], (f"merged-{number}" for number in itertools.count(2)))
    out = next(output / each for each in names if not os.path.lexists(output / each))
    seconds = min(MERGE_SECONDS, time_to_spare(info.args, in_default_group=True))
    if not (weights := training.current_weights()):
        raise RuntimeError("the final adapter was not gathered")
    logger.info("Merging the adapter into the base model.")
    with temporary.hidden_folder(output) as hidden:
        info.model.save_pretrained(str(hidden), state_dict=weights)
        folder = hidden / live_model.adapter_folders(info.model)[name]
        manifests.write(name, read_as_saved(record, folder, name), (), record.libraries)
        command = [sys.executable, "-m", "servable_lora", "fix", str(folder), "--merge", "--json", f"--out={out}"]
        command += [f"--stack={path}" for path in record.earlier_paths]
        command += [f"--initial-adapter={output / INITIAL_FOLDER / name}"] * (name in record.initial_adapters)
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            temporary.remove_abandoned(output)
            logger.error(
                "Merging took more than %.3g s. Run `servable-lora fix --merge` on the saved adapter.", seconds
            )
            return
    if not done.stdout:
        raise RuntimeError(done.stderr.decode(errors="replace").strip()[-500:] or f"status {done.returncode}")
    report = json.loads(done.stdout)["adapters"][0]
    findings = "".join(f"\n  {f['rule']}: {f['message']} {f['remedy']}" for f in report["findings"])
    if report["serve"]:
        logger.info(
            "The merged model is in %s. Serve it with: %s%s", out, shell_command(report["serve"]["argv"]), findings
        )
    elif out.exists():
        logger.warning("The merged model in %s is %s.%s", out, VERDICT_WORDS[report["verdict"]], findings)
    else:
        logger.error("No merged model was written.%s", findings)
