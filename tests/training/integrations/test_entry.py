"""The entry among LLaMA-Factory's flags."""

import pytest

from servable_lora import Smoke, UsageError
from servable_lora.training.integrations.llamafactory import take_entry


@pytest.mark.parametrize(
    ("flags", "entry"),
    [
        ("--servable_lora", True),
        ("--servable_lora True", True),
        ("--servable-lora=true", True),
        ("--servable_lora.vllm 0.30", {"vllm": "0.30"}),
        ("--servable_lora.merge True --servable_lora True", {"merge": True}),
        ("--servable_lora.smoke.timeout 5", {"smoke": {"timeout": 5}}),
        ("--servable_lora False --servable_lora.vllm 0.30", False),
    ],
)
def test_the_entry_is_taken_out_and_the_other_flags_stay(flags, entry):
    found = take_entry(["--do_train", *flags.split(), "--output_dir", "servable"])
    assert found == (entry, ["--do_train", "--output_dir", "servable"])


@pytest.mark.parametrize("option", ["timeout", "gpu_memory"])
def test_a_flag_without_its_number_is_not_taken_for_1(option):
    entry, _ = take_entry([f"--servable_lora.smoke.{option}", "--do_train"])
    with pytest.raises(UsageError, match=f"{option} is True"):
        Smoke("engine", **entry["smoke"])


def test_a_mistyped_flag():
    with pytest.raises(UsageError, match="Did you mean 'servable_lora'"):
        take_entry(["--servable_loar", "True"])
