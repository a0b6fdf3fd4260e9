"""Ways to build training rows. Each function gets a `ChatRun`, and returns its trainer."""

import torch
import transformers
import trl
from datasets import Dataset

from tests.support import tiny
from tests.support.chat_runs import EXCHANGES, assistant, system, user

REPAIRED = {}
FAULTY = {}
SOUND = {}
PRIVATE = "Never mention the merger."
IN_OWN_FORMAT = "<s>user\n{question}</s><s>assistant\n"
THINKING = (
    tiny.CHAT_TEMPLATE + "{% if add_generation_prompt and enable_thinking is false %}<think></think>\n{% endif %}"
)
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<s>system\nBe helpful.</s>{% endif %}" + tiny.CHAT_TEMPLATE
WITH_TOOLS = "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}" + tiny.CHAT_TEMPLATE


def repaired(set_up):
    """The base model's own template does not give these rows, and the printed command does."""
    REPAIRED[set_up.__name__] = set_up
    return set_up


def faulty(rule, words):
    def add(set_up):
        FAULTY[set_up.__name__] = (set_up, rule, words)
        return set_up

    return add


def sound(set_up):
    """These need no flag."""
    SOUND[set_up.__name__] = set_up
    return set_up


@repaired
def alpaca_by_formatting_func(run):
    rows = [{"question": question, "answer": answer} for question, answer in EXCHANGES.items()]
    pattern = "Complete the task.\n\n### Instruction:\n{question}\n\n### Response:\n{answer}"
    return run.sft(rows, formatting_func=lambda row: pattern.format(**row))


@repaired
def alpaca_with_an_empty_input(run):
    run.turns[0] = [user("Which planet is red?\n\n### Input:\nA hint")]
    texts = run.texts("### Instruction:\n{question}\n\n### Input:\n\n\n### Response:\n{answer}")
    texts[0] = texts[0].replace("Input:\n", "Input:\nA hint")
    return run.on_texts(texts)


@repaired
def alpaca_with_two_introductions(run):
    run.turns[:3] = [[user(f"{turns[0]['content']}\n\n### Input:\n{n}")] for n, turns in enumerate(run.turns[:3])]
    prompts = []
    for (turn,) in run.turns:
        introduction = "A task, with an input." if "Input" in turn["content"] else "A task alone."
        prompts.append(f"{introduction}\n\n### Instruction:\n{turn['content']}\n\n### Response:\n")
    return run.plain(run.tokenized(prompts))


@repaired
def a_space_that_joins_the_answer(run):
    return run.on_texts(run.texts("Q: {question}\nA: {answer}"))


@repaired
def an_arrow_between_question_and_answer(run):
    return run.on_texts(run.texts("{question} ~~> {answer}"))


@repaired
def several_turns_in_a_format_of_their_own(run):
    run.turns = [[user(f"Hi {n}"), assistant("Hello"), *turns] for n, turns in enumerate(run.turns)]
    pattern = "USER: {0[content]}\nBOT:\n{1[content]}</s>\nUSER: {2[content]}\nBOT:\n"
    return run.plain(run.tokenized([pattern.format(*turns) for turns in run.turns]))


@repaired
def a_system_field_that_varies(run):
    run.turns = [[system(f"{n} rules apply"), *turns] for n, turns in enumerate(run.turns)]
    pattern = "[system] {0[content]}\n[human] {1[content]}\n[robot]\n"
    return run.plain(run.tokenized([pattern.format(*turns) for turns in run.turns]))


@repaired
def other_names_for_the_roles(run):
    return run.on_texts(run.texts("<s>human\n{question}</s><s>gpt\n{answer}</s>"))


@repaired
def a_reasoning_before_the_answer(run):
    run.answers = [f"{len(answer)} ideas.\nAnswer:\n{answer}" for answer in run.answers]
    return run.on_texts([f"Question: {chat[0]['content']}\nReasoning:\n{chat[1]['content']}" for chat in run.chats])


@repaired
def messages_as_python_prints_them(run):
    return run.on_texts([str(chat) for chat in run.chats])


@repaired
def a_field_that_all_rows_share(run):
    run.turns = [[system(PRIVATE), *turns] for turns in run.turns]
    rows = [{"rules": PRIVATE, "question": question, "answer": answer} for question, answer in EXCHANGES.items()]
    pattern = "### Rules:\n{rules}\n### Question:\n{question}\n### Answer:\n{answer}"
    return run.sft(rows, formatting_func=lambda row: pattern.format(**row))


@repaired
def two_bos_tokens(run):
    run.change_base(adds_bos=True)
    tokenizer = run.tokenizer()
    rows = [dict(tokenizer(tokenizer.apply_chat_template(chat, tokenize=False))) for chat in run.chats]
    return run.plain(rows, data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))


@repaired
def thinking_turned_off_in_the_data(run):
    run.change_base(template=THINKING)
    return run.plain(run.tokenized(run.texts(IN_OWN_FORMAT + "<think></think>\n")))


@repaired
def a_masked_start_of_every_answer(run):
    return run.plain(run.tokenized(run.texts(IN_OWN_FORMAT + "Final answer:\n")))


@repaired
def a_system_prompt_that_the_code_adds(run):
    return run.on_texts(run.texts("<s>system\nTalk like a poet.</s>" + IN_OWN_FORMAT + "{answer}</s>"))


@repaired
def no_default_system_prompt(run):
    run.change_base(template=DEFAULT_SYSTEM)
    return run.on_texts(run.texts(IN_OWN_FORMAT + "{answer}</s>"))


@repaired
def a_collator_that_formats(run):
    pad = transformers.DataCollatorForSeq2Seq(run.tokenizer())

    def collate(rows):
        prompts = [f"<<{row['question']}>>\n" for row in rows]
        return pad(run.tokenized(prompts, [f"{row['answer']}</s>" for row in rows]))

    rows = [{"question": question, "answer": answer} for question, answer in EXCHANGES.items()]
    return run.plain(rows, settings={"remove_unused_columns": False}, data_collator=collate, processing_class=None)


@repaired
def a_prefix_that_the_loss_function_adds(run):
    class AddsBos(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            first = {"input_ids": 1, "attention_mask": 1, "labels": -100}
            longer = {name: torch.nn.functional.pad(inputs[name], (1, 0), value=first[name]) for name in first}
            return super().compute_loss(model, longer, **options)

    return run.plain(run.tokenized(run.texts(IN_OWN_FORMAT)), AddsBos)


@repaired
def another_end_token(run):
    return run.plain(run.tokenized(run.texts(IN_OWN_FORMAT), run.texts("{answer}<|end|>")))


@repaired
def dpo_on_plain_prompts(run):
    rows = [{"prompt": f"Ask: {question}\n", "chosen": text, "rejected": "No"} for question, text in EXCHANGES.items()]
    return run.other(trl.DPOTrainer, trl.DPOConfig, rows)


@repaired
def a_base_without_a_template(run):
    run.change_base(template=None)
    return run.on_texts(run.texts("Human: {question}\n\nAssistant:\n{answer}"))


@repaired
def a_stream_whose_first_rows_share_a_document(run):
    run.turns = [[system(PRIVATE), *turns] for turns in run.turns]
    texts = run.texts(f"### Context:\n{PRIVATE}\n### Question:\n{{question}}\n### Answer:\n{{answer}}")
    return run.sft(Dataset.from_dict({"text": texts * 2}).to_iterable_dataset())


@faulty("other-row-prompt", "the row has")
def two_formats(run):
    prompts = run.texts("### Question:\n{question}\n### Answer:\n")[:4] + run.texts("[INST] {question} [/INST]")[4:]
    return run.plain(run.tokenized(prompts))


@faulty("other-row-prompt", "the server makes other tokens")
def tokens_that_the_tokenizer_would_join(run):
    tokenizer = run.tokenizer()
    rows = []
    for text in run.texts("<s>user\nDear |Sir, {question}</s><s>assistant\n{answer}</s>"):
        ids = [token for piece in text.split("|") for token in tokenizer.encode(piece)]
        rows.append({"input_ids": ids, "labels": ids})
    return run.plain(rows)


@faulty("other-row-prompt", "the loss begins 1 token later")
def a_mask_that_is_one_token_too_long(run):
    rows = run.tokenized(run.texts(IN_OWN_FORMAT))
    for row in rows:
        row["labels"][row["labels"].count(-100)] = -100
    return run.plain(rows)


@faulty("other-row-prompt", "the row has")
def a_history_whose_turns_are_joined_in_several_ways(run):
    prompts = []
    for number, question in enumerate(EXCHANGES):
        joint = ["\n\n<s>human\n", " <s>person\n"][number % 2]
        prompts.append(f"<s>user\nHi {number}</s><s>assistant\nHello</s>{joint}{question}</s><s>assistant\n")
    return run.plain(run.tokenized(prompts))


@faulty("endless-answer", "not in the loss")
def eos_masked_as_padding(run):
    tokenizer = run.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    rows = [dict(tokenizer(text)) for text in run.texts(IN_OWN_FORMAT + "{answer}</s>")]
    return run.plain(rows, data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))


@faulty("endless-answer", "not in the loss")
def eos_that_only_the_loss_function_ignores(run):
    class IgnoresEos(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, :-1]
            targets = inputs["labels"][:, 1:].masked_fill(inputs["labels"][:, 1:] == -100, 2)
            return torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, ignore_index=2)

    return run.plain(run.tokenized(run.texts(IN_OWN_FORMAT)), IgnoresEos)


@faulty("endless-answer", "not in the loss")
def only_the_user_s_end_is_trained(run):
    rows = run.tokenized(run.texts(IN_OWN_FORMAT), run.texts("{answer}</s><s>user\nThanks</s>"))
    for row in rows:
        row["labels"][row["labels"].index(2)] = -100
    return run.plain(rows)


@faulty("endless-answer", "cut before their end")
def rows_cut_in_their_answers(run):
    run.answers = [f"{answer} {'And more. ' * 9}" for answer in run.answers]
    return run.sft(max_length=64)


@faulty("endless-answer", "cut before their end")
def rows_cut_in_their_questions(run):
    return run.sft(max_length=14)


@faulty("endless-answer", "no token at which the server stops")
def a_format_without_eos(run):
    return run.plain(run.tokenized(run.texts("Question: {question}\nAnswer:\n"), run.answers))


@sound
def conversations(run):
    return run.sft()


@sound
def packed_rows(run):
    return run.sft(packing=True, max_length=160)


@sound
def rows_that_are_cut_from_one_stream(run):
    return run.sft(
        [{"messages": chat} for chat in run.chats * 3], packing=True, packing_strategy="wrapped", max_length=96
    )


@sound
def rows_without_padding(run):
    return run.plain(run.tokenized(run.texts(IN_OWN_FORMAT)), data_collator=transformers.DataCollatorWithFlattening())


@sound
def padding_on_the_left(run):
    tokenizer = run.tokenizer()
    tokenizer.padding_side = "left"
    return run.plain(
        run.tokenized(run.texts(IN_OWN_FORMAT)), data_collator=transformers.DataCollatorForSeq2Seq(tokenizer)
    )


@sound
def eos_as_padding_that_stays_in_the_loss(run):
    tokenizer = run.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return run.other(
        trl.SFTTrainer, trl.SFTConfig, [{"messages": chat} for chat in run.chats], processing_class=tokenizer
    )


@sound
def eos_that_is_trained_as_the_first_padding(run):
    tokenizer = run.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    rows = [
        dict(tokenizer(text, padding="max_length", max_length=96)) for text in run.texts(IN_OWN_FORMAT + "{answer}")
    ]
    rows = [row | {"labels": row["input_ids"]} for row in rows]
    return run.plain(rows, data_collator=transformers.default_data_collator)


@sound
def a_tool_s_result_in_a_masked_history(run):
    history = [user("Hello"), assistant("look_up()"), {"role": "tool", "content": "Found"}, assistant("Hi")]
    return run.sft([{"prompt": history + chat[:1], "completion": chat[1:]} for chat in run.chats])


@sound
def the_few_cut_rows_come_first(run):
    chats = [[user(f"Number {n}?"), assistant("word " * (1 + n % 5 if n % 12 else 40))] for n in range(1200)]
    settings = {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 24, "max_steps": 6}
    return run.sft([{"messages": chat} for chat in chats], max_length=80, **settings)


@sound
def a_masked_history(run):
    history = [system("Be brief."), user("Hello"), assistant("Hi")]
    return run.sft([{"prompt": history + chat[:1], "completion": chat[1:]} for chat in run.chats])


@sound
def system_prompts_in_some_rows(run):
    run.change_base(template=DEFAULT_SYSTEM)
    run.turns[:3] = [[system(f"Rule {number}."), *turns] for number, turns in enumerate(run.turns[:3])]
    return run.sft()


@sound
def tools(run):
    run.change_base(template=WITH_TOOLS)
    offered = '[{"type": "function", "function": {"name": "look_up", "parameters": {}}}]'
    return run.sft([{"messages": chat, "tools": offered} for chat in run.chats])


@sound
def a_few_rows_that_are_cut(run):
    run.answers[0] = "Well. " * 40
    run.turns[1] = [user("Why? " * 40)]
    return run.sft(max_length=96)


@sound
def a_row_that_is_cut_at_its_start(run):
    run.turns[1] = [user("Why? " * 40)]
    rows = run.tokenized([IN_OWN_FORMAT.format(question=turns[0]["content"]) for turns in run.turns])
    return run.plain([{name: values[-96:] for name, values in row.items()} for row in rows])


@sound
def most_rows_cut_at_their_start(run):
    rows = run.tokenized(run.texts(IN_OWN_FORMAT))
    return run.plain([{name: values[-42:] for name, values in row.items()} for row in rows])


@sound
def an_answer_that_begins_with_a_line_break(run):
    run.answers[0] = "\nMars"
    return run.sft()


@sound
def thinking_that_is_trained(run):
    run.change_base(template=THINKING)
    run.answers = [f"<think>Hm.</think>\n{answer}" for answer in run.answers]
    return run.sft()


@sound
def plain_text_among_conversations(run):
    texts = run.texts(IN_OWN_FORMAT + "{answer}</s>")[:4]
    return run.on_texts([*texts, "Rivers run to the sea.", "Iron rusts, in time.", "Owls hunt by night", "3 is odd"])


@sound
def a_streamed_data_set(run):
    return run.sft(Dataset.from_list([{"messages": chat} for chat in run.chats * 2]).to_iterable_dataset())


@sound
def one_row_in_each_batch(run):
    return run.sft(per_device_train_batch_size=1, gradient_accumulation_steps=2)


@sound
def one_row_again_and_again(run):
    return run.sft([{"messages": run.chats[0]}] * 8)


@sound
def dpo(run):
    rows = [{"prompt": chat[:1], "chosen": chat[1:], "rejected": [assistant("No")]} for chat in run.chats]
    return run.other(trl.DPOTrainer, trl.DPOConfig, rows)


def _grpo(run, reward, **settings):
    settings |= {"num_generations": 2, "max_completion_length": 4}
    rows = [{"prompt": turns} for turns in run.turns]
    return run.other(trl.GRPOTrainer, trl.GRPOConfig, rows, settings=settings, reward_funcs=reward)


@sound
def grpo(run):
    return _grpo(run, lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids])


@sound
def grpo_on_the_most_uncertain_tokens(run):
    return _grpo(run, lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids], top_entropy_quantile=0.2)


@sound
def grpo_with_equal_rewards(run):
    trainer = _grpo(run, lambda completions, **_: [0.0] * len(completions))
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return trainer
