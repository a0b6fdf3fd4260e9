import os
import sys
from collections import Counter

import pytest
import torch
import transformers

from servable_lora import ServableLoRA, verify
from tests.support import saved, tiny
from tests.support.adapters import Folder

SAVES = 15


def ready(base, tmp_path, name="out"):
    callback = ServableLoRA(export_dir=tmp_path / "export")
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path / name, [callback], max_steps=1, save_strategy="no")
    trainer.train()
    return trainer


def save_with(trainer, value):
    with torch.no_grad():
        next(parameter for parameter in trainer.model.parameters() if parameter.requires_grad).fill_(value)
    trainer.save_model()


@pytest.mark.sweep
def test_processes_that_share_an_export_dir_lose_nothing(base, tmp_path):
    children = []
    for number, trainer in enumerate([ready(base, tmp_path, f"out-{number}") for number in range(4)]):
        if (child := os.fork()) == 0:
            try:
                for save in range(SAVES):
                    save_with(trainer, 1 + number * SAVES + save)
            finally:
                os._exit(0)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)
    reports = verify(tmp_path / "export").adapters
    values = [max(tensor.max().item() for tensor in Folder(tmp_path / each.path).tensors.values()) for each in reports]
    assert sorted(values) == list(range(1, 4 * SAVES + 1))
    assert {each.verdict for each in reports} == {saved.manifest(tmp_path / "export/latest")["verdict"]} == {"servable"}


def test_a_new_run_into_an_old_export_dir_gets_a_warning_and_a_resumed_one_none(base, tmp_path, caplog):
    def warnings(**options):
        caplog.clear()
        tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA(export_dir=tmp_path / "export")]).train(**options)
        return caplog.text.count("exports of an earlier run")

    assert [warnings(), warnings(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), warnings()] == [0, 0, 1]


def file_operations(action):
    """Counted, and not timed."""
    calls = Counter()

    def count(_frame, event, function):
        calls[function.__name__ if event == "c_call" and function.__module__ in ("posix", "io") else None] += 1

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls.total() - calls[None]


def test_the_work_of_a_save_does_not_grow_with_the_earlier_exports(base, tmp_path):
    trainer = ready(base, tmp_path)
    work = []
    for value in range(1, 101):
        if value in (5, 100):
            work.append(file_operations(lambda: save_with(trainer, value)))  # noqa: B023
        else:
            save_with(trainer, value)
    assert work[1] < work[0] + 30


def test_nor_with_the_earlier_checkpoints(base, tmp_path):
    callback = ServableLoRA(export_dir=tmp_path / "export")
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [callback], max_steps=60, save_steps=1)
    work = []

    class Counts(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (3, 60):
                folder = str(tmp_path / f"checkpoint-{state.global_step}")
                work.append(file_operations(lambda: trainer.save_model(folder, _internal_call=True)))

    trainer.add_callback(Counts())
    trainer.train()
    assert work[0] == work[1]
