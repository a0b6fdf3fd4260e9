"""`compare` with a real vLLM and a real SGLang, and the same stages in the smoke test, `deploy` and `audit`."""

import json
import shutil

import pytest
import torch
import transformers
import trl
from click.testing import CliRunner

from servable_lora import UsageError, audit, compare, deploy, verify
from servable_lora.cli import app
from tests.support import adapters, chat_runs, exports, servers, sglang, tiny, vllm
from tests.support.stages import assert_differs, assert_same, differing, results, row_of, stage

pytestmark = pytest.mark.slow

CHATS = [
    {"instruction": "Name a colour.", "output": "Blue is one of them, I think."},
    {"conversations": [{"from": "human", "value": "A private question"}]},
]
OTHER_TEMPLATE = tiny.CHAT_TEMPLATE.replace("\\n", ": ")


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    return adapters.train_adapter(base, tmp_path_factory.mktemp("trained") / "pirate")[0].path


def train_with(base, folder, tokenizer):
    run = chat_runs.ChatRun(base, folder)
    rows = [{"messages": chat} for chat in run.chats]
    model = adapters.as_if_trained(tiny.lora_model(base))
    trainer = run.other(trl.SFTTrainer, trl.SFTConfig, rows, model, {"max_steps": 1}, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return run.out


def splitting_otherwise(base, folder):
    """The same text, with the ids of two letters swapped."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("model*"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["w"], vocabulary["~"] = vocabulary["~"], vocabulary["w"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_a_served_adapter_is_the_same_and_the_server_is_left_as_it_was(trained, empty_engine, relay):
    empty_engine.load(trained, "pirate")
    row = row_of(trained, relay.url)
    assert_same(row)
    assert row.server.name == "pirate"
    assert row.smoke.agreement.same_top_token == 1
    assert row.smoke.agreement.kl_divergence < 1e-4
    assert row.smoke.rounding.kl_divergence < 1e-4
    assert not [route for route, _ in relay.seen if "lora_adapter" in route]


def with_another_template(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, chat_template=OTHER_TEMPLATE)
    return train_with(base, tmp_path / "run", tokenizer)


def with_other_ids(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(splitting_otherwise(base, tmp_path / "tokenizer"))
    return train_with(base, tmp_path / "run", tokenizer)


def on_another_base(base, tmp_path):
    other = tiny.save_base(tmp_path / "base", initializer_range=0.12)
    return train_with(other, tmp_path / "run", transformers.AutoTokenizer.from_pretrained(base))


def with_a_temperature(base, tmp_path):
    same = shutil.copytree(base, tmp_path / "base")
    exports.edit_json(same / "generation_config.json", do_sample=True, temperature=0.6)
    return train_with(same, tmp_path / "run", transformers.AutoTokenizer.from_pretrained(base))


def with_another_end(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace(
        "'</s>'", "('<pad>' if loop.last and m.role == 'assistant' else '</s>')"
    )
    return train_with(base, tmp_path / "run", tokenizer)


@pytest.mark.parametrize(
    ("name", "train", "shown"),
    [
        ("text", with_another_template, "After 'user', training has ': What is two"),
        ("tokens", with_other_ids, "'w'"),
        ("base", on_another_base, "other base weights"),
        (
            "sampling",
            with_a_temperature,
            "another temperature. The trained model's generation config has temperature 0.6",
        ),
        ("stop", with_another_end, "<pad>"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_a_fault_is_named_at_its_stage_by_compare_and_by_audit(base, empty_engine, name, train, shown, tmp_path):
    folder = train(base, tmp_path)
    empty_engine.load(folder, "pirate")
    row = row_of(folder, empty_engine.url)
    assert differing(row)[0] == name
    assert shown in row.findings[0].message
    assert row.verdict == "unservable"
    if name != "base":
        assert differing(row) == [name]
        assert row.kept == pytest.approx(1, abs=0.01)
    if name not in ("base", "tokens"):  # the static check finds those first, and then no request is sent
        assert differing(audit(empty_engine.url).adapters[0]) == [name]


def test_an_adapter_at_half_its_scale(trained, empty_engine, tmp_path):
    halved = adapters.Folder(trained).copy(tmp_path / "halved").configure(lora_alpha=5)
    empty_engine.load(halved.path, "pirate")
    row = row_of(trained, empty_engine.url)
    assert_differs(row, "adapter")
    assert row.smoke.kept.low < row.kept < row.smoke.kept.high < 0.7


def test_the_model_must_be_named_among_several_and_the_base_model_has_no_adapter(base, trained, empty_engine, adapter):
    for name in ("one", "two"):
        empty_engine.load(adapter.path, name)
    with pytest.raises(UsageError, match=r"several models \(one, two\)"):
        compare(trained, empty_engine.url)
    with pytest.raises(UsageError, match="Did you mean 'two'"):
        compare(trained, empty_engine.url, model="twoo")

    row = row_of(trained, empty_engine.url, model=str(base))
    assert_differs(row, "adapter")
    assert row.kept == 0
    assert [finding.rule for finding in row.findings] == ["smoke-no-effect", "base-model-asked"]


def test_no_request_is_sent_for_a_broken_adapter(adapter, empty_engine, relay):
    adapter.put({adapters.Q_B: adapter.tensors[adapters.Q_B] * torch.nan})
    empty_engine.load(adapter.path, "pirate")
    row = row_of(adapter, relay.url)
    assert row.verdict == "unservable"
    assert results(row)["text"] == "same"
    assert "pirate" not in [body.get("model") for _, body in relay.seen]


def test_chats_give_answers_side_by_side_without_a_manifest(adapter, empty_engine, tmp_path):
    empty_engine.load(adapter.path, "pirate")
    (tmp_path / "chats.json").write_text(json.dumps(CHATS))
    words = [
        "compare",
        str(adapter.path),
        "--with",
        empty_engine.url,
        "--chats",
        str(tmp_path / "chats.json"),
        "--json",
    ]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output

    (row,) = json.loads(result.stdout)["adapters"]
    assert row["stages"][0]["detail"] == "In 5 conversations."
    assert [answers["question"] for answers in row["smoke"]["answers"]] == ["Name a colour.", "A private question"]
    for answers in row["smoke"]["answers"]:
        assert answers["served"][:8] == answers["trained"][:8] != answers["base"][:8]


@pytest.mark.sweep
def test_deploy_takes_chats_and_keeps_them_out_of_its_copy(trained, empty_engine, tmp_path):
    (row,) = deploy(trained, to=empty_engine.url, copy_to=tmp_path, chats=CHATS).adapters
    assert_same(row)
    assert len(row.smoke.answers) == 2
    assert not [path for path in tmp_path.rglob("*.json") if "private question" in path.read_text()]


@pytest.mark.sweep
def test_the_smoke_test_and_audit_take_chats(trained, empty_engine):
    rows = [verify(trained, smoke=empty_engine.url, chats=CHATS).adapters[0]]
    empty_engine.load(trained, "pirate")
    rows += audit(empty_engine.url, chats=CHATS).adapters
    for row in rows:
        assert_same(row)
        assert len(row.smoke.answers) == 2


@pytest.mark.sweep
def test_sampling_defaults_that_the_operator_has_named_do_not_stop_a_deployment(base, empty_engine, tmp_path):
    folder = with_a_temperature(base, tmp_path)
    place = {"to": empty_engine.url, "copy_to": tmp_path / "copies"}
    assert_differs(deploy(folder, **place).adapters[0], "sampling")
    assert not empty_engine.adapters()
    (row,) = deploy(folder, **place, vllm_args="--enable-lora --generation-config vllm").adapters
    assert_same(row, not_compared=["sampling"])


def test_other_tokens_from_other_predictions_are_no_sign_of_other_settings(trained, empty_engine, relay):
    """On a CPU, vLLM 0.32 can give a request for the base model the adapter of another request in its batch."""

    def alter(route, body):
        if "seed" in body and "temperature" not in body:
            body["model"] = "pirate"

    empty_engine.load(trained, "pirate")
    relay.alter = alter
    assert_same(audit(relay.url).adapters[0], not_compared=["sampling"])


def only_openai_routes(*also_missing):
    def alter(route, body):
        if not route.startswith("/v1/") or route in also_missing:
            return 404, "Not Found"
        return None

    return alter


@pytest.mark.sweep
def test_behind_a_gateway_with_only_openai_s_routes(base, trained, empty_engine, relay):
    empty_engine.load(trained, "pirate")
    relay.alter = only_openai_routes()
    assert_same(row_of(trained, relay.url, model="pirate"), ["text", "tokens", "base", "sampling", "stop"])
    assert_differs(row_of(trained, relay.url, model=str(base)), "adapter")

    relay.alter = only_openai_routes("/v1/completions")
    row = row_of(trained, relay.url, model="pirate")
    assert row.verdict == "inconclusive"
    assert row.kept is None


def test_a_key_goes_only_where_it_is_meant_for(trained, empty_engine, relay, monkeypatch):
    empty_engine.load(trained, "pirate")
    relay.alter = only_openai_routes()
    relay.authorization = "Bearer the-key"
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    assert "SERVABLE_LORA_API_KEY" in row_of(trained, relay.url, model="pirate").findings[0].remedy

    monkeypatch.setenv("SERVABLE_LORA_API_KEY", "the-key")
    assert row_of(trained, relay.url, model="pirate").verdict == "servable"


@pytest.mark.parametrize(
    "answer",
    [
        lambda handler, done: done.wait(),
        lambda handler, done: servers.reply(handler, 503, b"Loading"),
        lambda handler, done: servers.reply(handler, 200, b"<html>"),
        lambda handler, done: servers.reply(handler, 200, {"data": []}),
    ],
    ids=["hanging", "loading", "a web page", "no model"],
)
def test_a_server_that_fails_is_inconclusive(trained, answer):
    with servers.serving(answer) as url:
        row = row_of(trained, url, timeout=0.5)
    assert row.verdict == "inconclusive"
    assert set(results(row).values()) == {"not-compared"}


@pytest.mark.sweep
def test_faults_in_a_server_s_own_flags_with_a_merged_model(base, trained, tmp_path):
    merged = exports.merged(base, trained, tmp_path / "merged")
    with vllm.engine(["vllm", "serve", str(merged)], tmp_path) as engine:
        assert_same(row_of(trained, engine.url), not_compared=["base"])

    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    tokenizer = splitting_otherwise(base, tmp_path / "tokenizer")
    exports.edit_json(tokenizer / "tokenizer_config.json", eos_token="<pad>")
    exports.edit_json(merged / "generation_config.json", eos_token_id=0)
    flags = ["--chat-template", str(tmp_path / "other.jinja"), "--tokenizer", str(tokenizer)]
    flags += ["--override-generation-config", '{"repetition_penalty": 1.3}']
    with vllm.engine(["vllm", "serve", str(merged), *flags], tmp_path) as engine:
        row = row_of(trained, engine.url)
    assert_differs(row, "text", "tokens", "sampling", "stop")
    assert "gets another repetition_penalty." in stage(row, "sampling").detail
    assert row.kept == pytest.approx(1, abs=0.05)


def test_sglang(base, trained, sglang_servers, tmp_path):
    wrong = with_a_temperature(base, tmp_path)
    flags = [*sglang.FOR_ANY_ADAPTER, "--lora-paths", f"pirate={trained}", f"warm={wrong}"]
    with sglang_servers(sglang.command(base, *flags)) as engine:
        row = row_of(trained, engine.url, model="pirate")
        assert_same(row)
        assert row.smoke.agreement.same_top_token == 1
        assert row.server.name == f"{base}:pirate"
        assert [finding.rule for finding in row.findings] == ["other-request-name"]

        assert_differs(row_of(wrong, engine.url), "sampling")
        assert_differs(row_of(trained, engine.url, model=str(base)), "adapter")
