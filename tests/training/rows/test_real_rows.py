"""The verdict on a run's real rows. `set_ups.py` holds the runs."""

import json
import logging

import pytest
import transformers

from servable_lora import NotServableError, ServableLoRA, save, verify
from tests.support import chat_runs, saved, sglang, tiny, tool_chats, vllm
from tests.support.chat_runs import EXCHANGES, ChatRun, assistant, system, user
from tests.support.sampling import Sample
from tests.training.rows import set_ups
from tests.training.rows.set_ups import FAULTY, REPAIRED, SOUND

SAMPLE = Sample(left_out=r"alpaca_with|rows_without|one_row|most_rows|padding_on|streamed|python|arrow|names_for|equal")


@pytest.fixture(scope="module")
def chat_base(tmp_path_factory):
    return chat_runs.save_base(tmp_path_factory.mktemp("chat-base"))


@pytest.fixture
def run(chat_base, tmp_path):
    return ChatRun(chat_base, tmp_path)


def flag_value(argv, flag):
    return argv[argv.index(flag) + 1] if flag in argv else None


def printed_prompt(run, report, turns):
    """Return what transformers makes of the turns with the printed command's template."""
    path = flag_value(report.serve.argv, "--chat-template")
    template = (run.out / path).read_text() if path else None
    tokenizer = run.tokenizer()
    text = tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", SAMPLE.cases(REPAIRED))
def test_the_printed_command_gives_every_row(run, name):
    report = run.train(REPAIRED[name])
    assert report.verdict == "servable", report.findings
    assert "prompt-flag" in [finding.rule for finding in report.findings]
    for turns, answer in zip(run.turns, run.answers, strict=True):
        assert run.has_row_with(printed_prompt(run, report, turns), answer), turns


@pytest.mark.sweep
@pytest.mark.parametrize("name", REPAIRED)
@pytest.mark.parametrize("engine_name", ["vllm", "sglang"])
def test_a_real_server_gives_every_row_and_stops(run, request, monkeypatch, engine_name, name):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang.ADMIN_KEY)
    run.train(REPAIRED[name])
    version = {"vllm": vllm.VERSION, "sglang": sglang.VERSION}[engine_name]
    report = verify(run.out, **{engine_name: version}).adapters[-1]
    serve = vllm.engine if engine_name == "vllm" else request.getfixturevalue("sglang_servers")
    last_token = [token for token in run.rows[0] if token][-1]
    with serve(report.serve.argv, run.folder) as engine:
        for turns, answer in zip(run.turns, run.answers, strict=True):
            assert run.has_row_with(tool_chats.served_prompt(engine, {"messages": turns}), answer), turns
        assert engine.stops_at("out", last_token)
        (tested,) = verify(run.out, smoke=engine.url, **{engine_name: version}).adapters
        assert tested.verdict == "servable", tested.findings


@pytest.mark.parametrize("name", FAULTY)
def test_rows_that_no_server_gives_are_not_servable(run, name, caplog):
    set_up, rule, words = FAULTY[name]
    report = run.train(set_up)
    assert report.verdict == "unservable"
    (error,) = [finding for finding in report.findings if finding.severity == "error"]
    assert error.rule == rule
    assert words in error.message
    assert f"As of step 3, this run's adapter is not servable.\n  {rule}" in caplog.text


@pytest.mark.parametrize("name", SAMPLE.cases(SOUND))
def test_sound_rows_need_no_flag(run, name):
    report = run.train(SOUND[name])
    assert report.verdict == "servable", report.findings
    assert [finding.rule for finding in report.findings if finding.rule != "shared-system-prompt"] == []
    assert report.request.route == "/v1/chat/completions"
    assert {"training rows", "forward pass"} <= set(report.checks.compared)


@pytest.mark.parametrize(
    "texts",
    [
        [f"{question} {answer}" for question, answer in EXCHANGES.items()],
        [f"Fact {number}: x = {number} + y;\nif x:\n    print(x)\n" * (number + 1) for number in range(8)],
        [
            "".join(f"{number}{line}\n# part {line} of the file, the same in all of them:\n" for line in "abcde")
            for number in range(8)
        ],
    ],
    ids=["prose", "code", "boilerplate"],
)
def test_plain_text_is_served_on_the_completions_route(run, texts):
    report = run.train(lambda run: run.on_texts(texts))
    assert report.verdict == "servable"
    assert report.findings == ()
    assert report.request.route == "/v1/completions"


def test_a_text_that_is_read_in_windows_is_plain_text(run):
    rows = [{"input_ids": row["input_ids"], "labels": [-100] * 6 + row["labels"][6:]} for row in tiny.token_lists()]
    assert run.train(lambda run: run.plain(rows)).request.route == "/v1/completions"


def test_whole_prompts_need_no_template_on_a_server_that_exists(run):
    report = run.train(set_ups.dpo_on_plain_prompts)
    assert report.request.route == "/v1/completions"
    assert verify(run.out, vllm_args="--enable-lora").verdict == "servable"


def test_a_server_that_exists_needs_the_derived_template(run):
    run.train(set_ups.alpaca_by_formatting_func)
    (finding,) = [
        each for each in verify(run.out, vllm_args="--enable-lora").adapters[-1].findings if each.severity == "error"
    ]
    assert finding.rule == "missing-prompt-flag"
    flags = f"--enable-lora --chat-template {run.out}/servable/chat_template.jinja"
    assert verify(run.out, vllm_args=flags).verdict == "servable"


def test_a_question_that_has_the_frame_does_not_get_it_twice(run):
    report = run.train(set_ups.alpaca_by_formatting_func)
    framed = "### Instruction:\nHello\n\n### Response:\n"
    assert printed_prompt(run, report, [user(framed)]) == printed_prompt(run, report, [user("Hello")])


def test_a_request_can_still_choose_its_system_prompt(run):
    report = run.train(set_ups.a_system_prompt_that_the_code_adds)
    text = run.tokenizer().decode(printed_prompt(run, report, [system("Be plain."), user("Hi")]))
    assert text == "<s>system\nBe plain.</s><s>user\nHi</s><s>assistant\n"


def test_a_question_without_the_shared_field_goes_into_its_own(run):
    report = run.train(set_ups.a_field_that_all_rows_share)
    assert "shared-system-prompt" in [finding.rule for finding in report.findings]
    text = run.tokenizer().decode(printed_prompt(run, report, [user("Hi")]))
    assert text == "### Rules:\n\n### Question:\nHi\n### Answer:\n"


@pytest.mark.parametrize("length", [70, 1000])
def test_a_format_is_found_in_blocks_that_begin_anywhere(run, length):
    texts = run.texts("### Instruction:\n{question}\n\n### Response:\n{answer}") * 3
    report = run.train(lambda run: run.on_texts(texts, packing=True, packing_strategy="wrapped", max_length=length))
    assert (
        run.tokenizer().decode(printed_prompt(run, report, [user("Hi")])) == "### Instruction:\nHi\n\n### Response:\n"
    )


@pytest.mark.parametrize("set_up", [set_ups.alpaca_by_formatting_func, set_ups.eos_masked_as_padding])
def test_a_finished_run_that_is_resumed_keeps_its_verdict_and_its_template(run, set_up):
    for resumes in (False, True):
        trainer = set_up(ChatRun(run.base, run.folder))
        trainer.args.save_strategy = "steps"
        trainer.train(resume_from_checkpoint=resumes)
    trainer.save_model()
    checkpoint, final = (saved.manifest(folder) for folder in (run.out / "checkpoint-4", run.out))
    assert final["verdict"] == checkpoint["verdict"]
    assert final["files"] == checkpoint["files"]


def test_a_few_rows_in_another_format_are_named(run):
    prompts = run.texts(set_ups.IN_OWN_FORMAT)
    prompts[3] = "Q: name a prime\n"
    report = run.train(lambda run: run.plain(run.tokenized(prompts)))
    assert report.verdict == "servable"
    assert [finding.rule for finding in report.findings] == ["mixed-prompts"]


@pytest.mark.parametrize("text", ["### Instruction:\nSing.\n\n### Response:\nLa.", "<s>user\nSing.\nBot: La."])
def test_one_row_in_another_format_shows_no_frame(run, text):
    report = run.train(lambda run: run.on_texts([text] * 8))
    assert report.verdict == "inconclusive"
    assert [finding.rule for finding in report.findings] == ["uncompared-rows"]


def test_a_model_that_gets_no_token_ids_is_not_passed(run):
    class Embeds(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            loss = model(inputs_embeds=model.get_input_embeddings()(inputs["input_ids"]), labels=inputs["labels"]).loss
            loss.backward()
            return loss.detach()

    report = run.train(lambda run: run.plain(run.tokenized(run.texts(set_ups.IN_OWN_FORMAT)), Embeds))
    assert report.verdict == "inconclusive"
    assert "training rows" in report.checks.not_compared


@pytest.mark.parametrize(
    "name", ["alpaca_by_formatting_func", "a_field_that_all_rows_share", "a_masked_history", "two_formats"]
)
def test_no_text_of_a_row_reaches_a_file_or_the_log(run, name, caplog):
    caplog.set_level(logging.DEBUG, "servable_lora")
    run.train(REPAIRED.get(name) or SOUND.get(name) or FAULTY[name][0])
    written = caplog.text.encode() + b"".join(path.read_bytes() for path in run.out.rglob("*") if path.is_file())
    for text in [*EXCHANGES, *EXCHANGES.values(), "Be brief.", set_ups.PRIVATE]:
        if len(text) > 6:
            assert text[:7].encode() not in written
            assert json.dumps(run.tokenizer().encode(text))[1:-1].encode() not in written


def test_words_that_the_questions_happen_to_share_stay_out_of_the_template(run):
    texts = [f"Q: What is the pin of {name} today?\nA:\n{len(name)}" for name in ("Al", "Bea", "Cyril", "Dora")]
    run.train(lambda run: run.on_texts(texts))
    template = (run.out / "servable/chat_template.jinja").read_text()
    assert "Q: " in template
    assert "What" not in template
    assert "today" not in template


@pytest.mark.parametrize("name", ["alpaca_by_formatting_func", "dpo_on_plain_prompts"])
def test_training_is_bit_identical(chat_base, tmp_path, name):
    runs = [ChatRun(chat_base, tmp_path / "ours"), ChatRun(chat_base, tmp_path / "stock", callback=None)]
    for each in runs:
        each.train(REPAIRED[name])
    ours, stock = (saved.as_saved(each.trainer.model.state_dict()) for each in runs)
    saved.assert_bit_equal(ours, stock)
    assert runs[0].rows == runs[1].rows


def test_on_failure_ends_the_run_at_a_checkpoint_right_after_the_first_steps(run):
    run.callback = ServableLoRA(on_failure="raise")
    with pytest.raises(NotServableError, match="endless-answer"):
        run.train(lambda run: run.sft(max_length=14, max_steps=50))
    assert [path.name for path in run.out.glob("checkpoint-*")] == ["checkpoint-3"]
    assert (run.out / "checkpoint-3/optimizer.pt").is_file()


def test_save_makes_the_same_comparisons_on_a_batch(run):
    trainer = set_ups.alpaca_by_formatting_func(ChatRun(run.base, run.folder, callback=None))
    trainer.train()
    batch = trainer.data_collator(list(trainer.train_dataset))
    report = save(trainer.model, run.folder / "saved", tokenizer=run.tokenizer(), batch=batch).adapters[0]
    assert {"training rows", "forward pass"} <= set(report.checks.compared)
    text = run.tokenizer().decode(printed_prompt(run, report, [user("Hi"), assistant("Ho"), user("Hm")]))
    assert text.endswith("### Instruction:\nHi\n\n### Response:\nHo</s>\n\n### Instruction:\nHm\n\n### Response:\n")

    without = save(trainer.model, run.folder / "without", tokenizer=run.tokenizer()).adapters[0]
    assert {"training rows", "forward pass"} <= set(without.checks.not_compared)


def test_a_document_that_a_stream_s_first_rows_share_stays_out_of_the_template(run):
    report = run.train(set_ups.a_stream_whose_first_rows_share_a_document)
    assert set_ups.PRIVATE not in (run.out / flag_value(report.serve.argv, "--chat-template")).read_text()


def test_tools_that_all_rows_offer_are_not_taken_for_a_system_prompt(run):
    run.change_base(template=set_ups.WITH_TOOLS.replace("<s>tools\n", "<s>system\nYou may call these:\n"))
    offered = '[{"type": "function", "function": {"name": "look_up", "parameters": {}}}]'
    report = run.train(lambda run: run.sft([{"messages": chat, "tools": offered} for chat in run.chats]))
    assert report.findings == ()
