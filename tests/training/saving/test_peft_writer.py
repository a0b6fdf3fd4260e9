import peft
import pytest

from servable_lora.training.saving import peft_writer
from tests.support import tiny


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def save(tmp_path_factory):
    """Change the weights and save them both ways. Returns whether the repeater needed PEFT."""
    repeaters = {}

    def save(model, **options):
        for parameter in model.parameters():
            parameter.data.normal_()
        state, calls = model.state_dict(), []
        options |= {"save_embedding_layers": False}

        def stock(folder):
            calls.append(folder)
            model.save_pretrained(folder, state_dict=state, **options)

        ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
        repeaters.setdefault(model, peft_writer.PeftWriter(model)).save(ours, state, options, stock)
        stock(theirs)
        assert contents(ours) == contents(theirs)
        return ours in calls

    return save


@pytest.mark.parametrize("lora", [{}, {"adapter_name": "named"}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_later_saves_have_the_bytes_that_peft_would_write(base, save, lora):
    model = tiny.lora_model(base, **lora)
    assert [save(model) for _ in range(3)] == [True, False, False]


def test_a_change_to_the_config_the_adapters_or_the_call_goes_to_peft(base, save):
    model = tiny.lora_model(base)
    save(model)
    model.peft_config["default"].lora_alpha = 3
    assert save(model)
    model.add_adapter("second", tiny.lora_config())
    assert [save(model), save(model)] == [True, False]
    assert save(model, selected_adapters=["second"])


def test_a_save_of_someone_elses_is_never_repeated(base):
    class Subclass(peft.PeftModel):
        def save_pretrained(self, *args, **kwargs):
            super().save_pretrained(*args, **kwargs)

    assert peft_writer.is_stock(tiny.lora_model(base).save_pretrained)
    assert not peft_writer.is_stock(Subclass(tiny.load(base), tiny.lora_config()).save_pretrained)
