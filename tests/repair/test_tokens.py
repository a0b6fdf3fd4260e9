import pytest
import torch
from peft import PeftModel

from tests.support import tiny, zoo
from tests.support.adapters import Folder
from tests.support.repairs import fixed, refusal


def trained(base, folder, resize=None, **lora):
    network = tiny.load(base)
    if resize:
        network.resize_token_embeddings(resize, mean_resizing=False)
    model = tiny.get_peft_model(network, tiny.lora_config(**lora))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return tiny.log_probabilities(model)


@pytest.mark.parametrize(
    ("name", "indices"),
    [
        ("llama", [47, 40]),
        ("llama", {"embed_tokens": list(range(40, 60)), "lm_head": [54]}),
        ("llama-tied", [40, 47]),
    ],
)
def test_trained_tokens_become_lora_exactly(tmp_path, name, indices):
    base = zoo.save(name, tmp_path / "base")
    want = trained(base, tmp_path / "adapter", trainable_token_indices=indices)
    assert fixed(tmp_path / "adapter", tmp_path / "out")[1] == ["token-lora"]
    got = tiny.log_probabilities(PeftModel.from_pretrained(tiny.load(base), tmp_path / "out"))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def test_tokens_beyond_the_base_s_vocabulary_take_a_merge(base, tmp_path):
    trained(base, tmp_path / "adapter", resize=264, trainable_token_indices=[260])
    assert "--merge" in refusal(tmp_path / "adapter", tmp_path / "out")


def test_so_do_those_of_a_model_whose_embedding_gets_no_lora(tmp_path):
    trained(zoo.save("gemma2", tmp_path / "base"), tmp_path / "adapter", trainable_token_indices=[40])
    assert "--merge" in refusal(tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize("indices", [{}, [], [40, 40], {"embed_tokens": None}])
def test_a_merge_refuses_ids_that_do_not_fit_the_saved_rows(base, tmp_path, indices):
    trained(base, tmp_path / "adapter", trainable_token_indices=[40, 47])
    Folder(tmp_path / "adapter").configure(trainable_token_indices=indices)
    assert "does not fit the saved rows" in refusal(tmp_path / "adapter", tmp_path / "out", merge=True)
