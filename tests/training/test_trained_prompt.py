"""The record of the trained prompt. `test_llamafactory.py` holds its flags against a real vLLM."""

import json
import shutil

import pytest
import transformers
from datasets import Dataset
from tokenizers import normalizers
from trl import SFTConfig, SFTTrainer

from servable_lora import PreflightError, ServableLoRA, UsageError
from servable_lora.formats.chat_templates import CONVERSATIONS
from tests.support import saved, tiny
from tests.support.adapters import Folder

TWO_TURNS = CONVERSATIONS["two turns"]["messages"]
OTHER_TEMPLATE = "{% for m in messages %}{{ m['role'] + ': ' + m['content'] + eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With a token for the end of a turn, and spare embedding rows."""
    return tiny.save_base(tmp_path_factory.mktemp("base"), specials=["<end>"], vocab_size=270)


@pytest.fixture
def tokenizer(base):
    return transformers.AutoTokenizer.from_pretrained(base)


def checkpoint(base, output, tokenizer, **options):
    tiny.trainer(tiny.lora_model(base), output, [ServableLoRA(**options)], tokenizer, max_steps=2).train()
    return Folder(output / "checkpoint-2")


def flags(folder):
    argv = saved.manifest(folder.path)["serve"]["argv"][4:-2]
    return dict(zip(argv[::2], argv[1::2], strict=True))


def test_the_base_s_own_prompt_needs_nothing(base, tokenizer, tmp_path):
    folder = checkpoint(base, tmp_path, tokenizer)
    prompt = saved.manifest(folder.path)["prompt"]
    assert tokenizer.decode(prompt["token_ids"][0]) == "<s>user\nWhat is two plus two?</s><s>assistant\n"
    assert folder.outcome() == ("servable",)
    assert flags(folder) == {}
    assert prompt["stop_token"] == "</s>"
    assert not (folder.path / "servable").exists()


def test_a_template_that_is_only_written_differently_needs_nothing(base, tokenizer, tmp_path):
    tokenizer.chat_template = "{# the same #}" + tiny.CHAT_TEMPLATE
    assert checkpoint(base, tmp_path, tokenizer).outcome() == ("servable",)


def test_trl_s_template_and_eos_settings_reach_the_command(base, tokenizer, tmp_path):
    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    settings = tiny.settings(tmp_path, use_cpu=True, bf16=False, max_steps=2)
    trainer = SFTTrainer(
        model=tiny.lora_model(base),
        args=SFTConfig(**settings, chat_template_path=str(tmp_path / "other.jinja"), eos_token="<end>"),
        train_dataset=Dataset.from_dict({"messages": [TWO_TURNS] * 4}),
        callbacks=[ServableLoRA()],
    )
    trainer.train()
    folder = Folder(tmp_path / "checkpoint-2")
    assert flags(folder) == {"--chat-template": "./servable/chat_template.jinja", "--generation-config": "./servable"}
    # The server renders with the base's tokenizer, whose `eos_token` is another.
    template = (folder.path / "servable/chat_template.jinja").read_text()
    served = tokenizer.apply_chat_template(TWO_TURNS, chat_template=template, return_dict=False)
    assert served == trainer.train_dataset[0]["input_ids"] == saved.manifest(folder.path)["prompt"]["token_ids"][1]
    assert json.loads((folder.path / "servable/generation_config.json").read_text())["eos_token_id"] == [2, 259]

    assert folder.outcome() == ("servable", "prompt-flag", "prompt-flag")
    assert folder.outcome(vllm_args="--enable-lora") == ("unservable", "missing-prompt-flag", "missing-prompt-flag")
    assert folder.outcome(vllm_args=" ".join(folder.report().serve.argv[3:])) == ("servable",)
    (folder.path / "servable/chat_template.jinja").unlink()
    assert folder.outcome()[:2] == ("unservable", "manifest-mismatch")


def test_a_new_token_in_a_spare_row_needs_the_tokenizer(base, tokenizer, tmp_path):
    tokenizer.add_tokens(["<tool>"])
    folder = checkpoint(base, tmp_path, tokenizer)
    assert flags(folder) == {"--tokenizer": "./servable"}
    served = transformers.AutoTokenizer.from_pretrained(folder.path / "servable")
    assert served.encode("<tool>", add_special_tokens=False) == [260]


def test_a_tokenizer_that_splits_in_another_way_is_served(base, tokenizer, tmp_path):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    folder = checkpoint(base, tmp_path, tokenizer)
    assert list(flags(folder)) == ["--tokenizer", "--chat-template"]
    served = transformers.AutoTokenizer.from_pretrained(folder.path / "servable")
    assert served.encode("Ahoy") == tokenizer.encode("ahoy")


def test_a_base_without_a_tokenizer_gets_the_trained_one(base, tokenizer, tmp_path):
    bare = shutil.copytree(base, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert flags(checkpoint(bare, tmp_path, tokenizer)) == {"--tokenizer": "./servable"}


class Shouting:
    """A framework's template, in the form of LLaMA-Factory's, that writes some messages in capitals."""

    efficient_eos = False

    def __init__(self, shouted):
        self.shouted = shouted

    def encode_oneturn(self, tokenizer, messages, system=None, tools=None):
        turns = [(role, text) for role, text in [("system", system), ("tools", tools)] if text]
        turns += [(message["role"], message["content"]) for message in messages]
        texts = [f"<s>{role}\n{text.upper() if role == self.shouted else text}</s>" for role, text in turns]
        prompt = "".join(texts[:-1]) + "<s>assistant\n"
        return tokenizer.encode(prompt), tokenizer.encode(f"{messages[-1]['content']}</s>")


@pytest.mark.parametrize(
    ("shouted", "extra", "streamed", "outcome"),
    [
        ("user", {}, False, ("unservable", "no-chat-template")),
        ("system", {}, False, ("servable",)),
        ("system", {"system": "Be brief."}, False, ("unservable", "partial-chat-template")),
        ("system", {}, True, ("inconclusive", "uncompared-prompt")),
        ("tools", {"system": "Be brief."}, False, ("servable",)),
        (
            "tools",
            {"tools": '[{"type": "function", "function": {"name": "f"}}]'},
            False,
            ("unservable", "other-tool-prompt"),
        ),
    ],
)
def test_what_no_template_renders_counts_if_the_data_has_it(
    base, tokenizer, tmp_path, shouted, extra, streamed, outcome
):
    template = Shouting(shouted)
    pairs = [template.encode_oneturn(tokenizer, TWO_TURNS[:2], **more) for more in ({}, {}, {}, extra)]
    rows = Dataset.from_list([{"input_ids": prompt + answer} for prompt, answer in pairs])
    trainer = tiny.trainer(tiny.lora_model(base), tmp_path, [ServableLoRA()], tokenizer, max_steps=2)
    trainer.train_dataset = rows.to_iterable_dataset() if streamed else rows
    trainer.data_collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer.data_collator.template = template
    trainer.train()
    report = Folder(tmp_path / "checkpoint-2").report()
    assert (report.verdict, *(finding.rule for finding in report.findings if finding.severity != "note")) == outcome
    assert "brief." not in (tmp_path / "checkpoint-2/servable_manifest.json").read_text()


def test_a_template_that_differs_only_with_tools(base, tokenizer, tmp_path, caplog):
    tokenizer.chat_template = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHAT_TEMPLATE
    assert flags(checkpoint(base, tmp_path, tokenizer)) == {"--chat-template": "./servable/chat_template.jinja"}
    folder = checkpoint(base, tmp_path / "given", tokenizer, vllm_args="--enable-lora")
    assert saved.manifest(folder.path)["verdict"] == "unservable"
    assert "will not be servable" in caplog.text


def test_the_user_s_own_chats_are_compared_and_kept_only_as_hashes(base, tokenizer, tmp_path):
    tokenizer.chat_template = "{% if 'Marigold' in messages[0].content %}!{% endif %}" + tiny.CHAT_TEMPLATE
    assert flags(checkpoint(base, tmp_path / "without", tokenizer)) == {}
    chats = [[{"role": "user", "content": "Project Marigold"}, {"role": "assistant", "content": "Yes."}]]
    folder = checkpoint(base, tmp_path, tokenizer, chats=chats)
    assert list(flags(folder)) == ["--chat-template"]
    assert len(saved.manifest(folder.path)["prompt"]["chats_sha256"][0]) == 64
    assert "Marigold" not in (folder.path / "servable_manifest.json").read_text()


@pytest.mark.parametrize("chats", ["Hello", [[]], [["Hello"]], [[{"role": "user", "content": "x" * 60_000}]]])
def test_chats_in_another_form_are_refused(chats):
    with pytest.raises(UsageError, match="chats"):
        ServableLoRA(chats=chats)


def test_the_base_s_template_has_changed_since(base, tokenizer, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    folder = checkpoint(own, tmp_path, tokenizer)
    (own / "chat_template.jinja").write_text(OTHER_TEMPLATE)
    assert folder.outcome() == ("unservable", "missing-prompt-flag")


def test_preflight_names_a_stop_token_that_cannot_be_learned(tmp_path):
    base = tiny.save_base(tmp_path / "base", specials=["<end>", "<reserved>"], tie_word_embeddings=True)
    network = tiny.load(base)
    network.lm_head.weight.data[259] = network.lm_head.weight.data[260] * 1.01
    network.save_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, eos_token="<end>")
    tokenizer.chat_template = OTHER_TEMPLATE
    with pytest.raises(PreflightError, match="untrained-stop-token"):
        checkpoint(base, tmp_path, tokenizer)

    model = tiny.lora_model(base, modules_to_save=["lm_head"])
    tiny.trainer(model, tmp_path, [ServableLoRA(merge=True)], tokenizer, max_steps=2).train()
    assert Folder(tmp_path / "merged").outcome() == ("servable",)

    tokenizer.eos_token = "</s>"
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("</s>", "<end>")
    report = checkpoint(base, tmp_path / "plain", tokenizer).report()  # its rows never have the template's <end>
    assert report.verdict == "servable"
    assert report.request.route == "/v1/completions"
