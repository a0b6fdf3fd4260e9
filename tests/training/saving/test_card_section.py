"""The verdict in the model cards that PEFT and TRL write."""

import shlex

import huggingface_hub
import trl

from servable_lora import ServableLoRA
from servable_lora.artifacts.model_card import read_section
from servable_lora.training.saving.session import SaveSession
from tests.support import faults, saved, tiny


def section(folder):
    return "\n".join(read_section(folder))


def trained(base, output, *callbacks, **options):
    trainer = tiny.trainer(tiny.lora_model(base), output, [*callbacks, ServableLoRA(**options)])
    trainer.train()
    trainer.save_model()
    return trainer


def test_trl_s_card_gets_the_verdict_and_keeps_it_when_it_is_written_anew(base, tmp_path):
    args = trl.SFTConfig(**tiny.settings(tmp_path, use_cpu=True, bf16=False))
    trainer = trl.SFTTrainer(tiny.lora_model(base), args, train_dataset=tiny.token_rows(), callbacks=[ServableLoRA()])
    trainer.train()
    trainer.save_model()
    trainer.create_model_card(model_name="pirate")

    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert card.data.model_name == "pirate"
    assert card.text.count("**servable** on vLLM") == 1
    assert "forward pass" in section(tmp_path).partition("- Not compared")[0]
    assert "**servable**" in section(tmp_path / "checkpoint-2")

    command = section(tmp_path).partition("```sh\n")[2].partition("\n")[0]
    assert shlex.split(command.replace("BASE_MODEL", str(base))) == saved.manifest(tmp_path)["serve"]["argv"]


def test_the_user_s_text_stays_and_no_local_path_is_added(base, tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n# Mine\n\nIt talks like a pirate.\n")
    flags = f"--enable-lora --download-dir '{tmp_path}/my models' --ssl-keyfile={tmp_path}/key"
    trained(base, tmp_path, vllm_args=flags).save_model()
    assert "# Mine\n\nIt talks like a pirate." in (tmp_path / "README.md").read_text()
    assert (tmp_path / "README.md").read_text().count("## Serving") == 1
    assert "--download-dir PATH" in section(tmp_path)
    assert str(tmp_path.parent) not in section(tmp_path)


def test_an_adapter_that_is_not_servable_has_no_command(base, tmp_path):
    trained(base, tmp_path, faults.Diverges(4))
    assert "**not servable**" in section(tmp_path)
    assert "```" not in section(tmp_path)


def test_new_weights_that_could_not_be_verified_do_not_keep_the_old_verdict(base, tmp_path, monkeypatch):
    trainer = trained(base, tmp_path)
    assert "**servable**" in section(tmp_path)
    monkeypatch.setattr(SaveSession, "_verify", lambda self: 1 / 0)
    trainer.save_model()
    assert "**servable**" not in (tmp_path / "README.md").read_text()
