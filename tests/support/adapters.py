"""Adapter folders to verify: a sound one, and ways to damage it."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from servable_lora import ServableLoRA, verify
from tests.support import tiny

WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
Q_A = f"{Q_PROJ}.lora_A.weight"
Q_B = f"{Q_PROJ}.lora_B.weight"


def as_if_trained(model):
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def with_second_adapter(model, **lora):
    """One that is not frozen, and is inactive as training begins."""
    model.add_adapter("second", tiny.lora_config(**lora))
    for name, parameter in as_if_trained(model).named_parameters():
        parameter.requires_grad = ".lora_" in name
    return model


def nudged(model):
    """Trained a little from where it started, which for PiSSA is not zero."""
    torch.manual_seed(1)
    for parameter in (parameter for name, parameter in model.named_parameters() if ".lora_" in name):
        parameter.data += 0.03 * torch.randn_like(parameter)
    return model


def save_adapter(base, folder, **lora):
    as_if_trained(tiny.lora_model(base, **lora)).save_pretrained(folder)
    (folder / WEIGHTS).chmod(0o644)
    patterns = {name: value for name, value in lora.items() if name.endswith("_pattern")}
    return Folder(folder).configure(**patterns) if patterns else Folder(folder)  # PEFT before 0.22 sorts their keys


def train_adapter(base, folder, strength=10, callback=None, **lora):
    """A real run of one step, whose manifest has a probe. `strength` sets adapters far apart. Gives the model too."""
    model = as_if_trained(tiny.lora_model(base, lora_alpha=strength, **lora))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    trainer = tiny.trainer(model, folder, [callback or ServableLoRA()], tokenizer, max_steps=1, save_strategy="no")
    trainer.train()
    trainer.save_model()
    return Folder(folder), model


class Folder:
    def __init__(self, path):
        self.path = path

    def copy(self, path):
        return Folder(shutil.copytree(self.path, path))

    @property
    def tensors(self):
        if not (self.path / WEIGHTS).exists():
            return torch.load(self.path / "adapter_model.bin")
        return {name: tensor.clone() for name, tensor in load_file(self.path / WEIGHTS).items()}

    def store(self, tensors):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, self.path / WEIGHTS)
        (self.path / WEIGHTS).chmod(0o644)
        return self

    def put(self, changes):
        """Replace or add tensors. None removes one."""
        return self.store({name: tensor for name, tensor in (self.tensors | changes).items() if tensor is not None})

    def rename(self, old, new):
        return self.store({name.replace(old, new, 1): tensor for name, tensor in self.tensors.items()})

    def pickle(self):
        torch.save(self.tensors, self.path / "adapter_model.bin")
        (self.path / WEIGHTS).unlink()
        return self

    @property
    def config(self):
        return json.loads((self.path / "adapter_config.json").read_text())

    def configure(self, **fields):
        (self.path / "adapter_config.json").write_text(json.dumps(self.config | fields))
        return self

    def report(self, **options):
        (report,) = verify(self.path, **options).adapters
        return report

    def outcome(self, **options):
        """The verdict, and then the rules that fired, apart from the note that PEFT's own saves all get."""
        report = self.report(**options)
        return (report.verdict, *(finding.rule for finding in report.findings if finding.rule != "private-file"))
