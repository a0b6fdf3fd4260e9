"""PEFT's answers to the user's chats on one GPU, and the same on a CPU."""

import pytest
import torch

from servable_lora.engines import registry
from servable_lora.formats.chat_files import read_chats
from servable_lora.rules import Check
from servable_lora.smoke import reference
from servable_lora.workflows.reading import Reader
from tests.support import adapters, devices, tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.sweep), devices.GPU])
def test_the_reference_has_the_trained_model_s_log_probabilities(base, device, tmp_path, monkeypatch):
    devices.require(device)
    model = adapters.as_if_trained(tiny.lora_model(base, use_dora=True, modules_to_save=["lm_head"])).eval()
    model.base_model.model.lm_head.modules_to_save["default"].weight.data *= 1.2
    model.save_pretrained(tmp_path)
    for name, value in devices.variables(device).items():
        monkeypatch.setenv(name, value)

    (facts,) = Reader().read(tmp_path)
    check = Check(facts, registry.newest(registry.DEFAULT_KEY))
    chats = read_chats([{"instruction": "Name a colour.", "output": "Blue."}])
    found = reference.thorough(check, reference.recorded(check), chats, 300, False, tiny.PROBE)
    assert found.probe.trained == pytest.approx(tiny.log_probabilities(model).tolist(), abs=1e-3)
    assert found.probe.base == pytest.approx(tiny.log_probabilities(tiny.load(base)).tolist(), abs=1e-3)

    (scored,) = found.scored_chats
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([scored.token_ids[: scored.prompt_length]])).logits
    assert scored.trained_answer[0] == logits[0, -1].argmax()
