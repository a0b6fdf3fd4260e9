"""The config entry, and the real `llamafactory-cli` on the ready-made configs with tiny bases swapped in."""

import base64
import json
import os
import shutil
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
import transformers
from peft import PeftModel

from examples.cpu_vllm import free_port
from servable_lora import UsageError, audit, compare, fix, verify
from servable_lora.formats.chat_templates import CONVERSATIONS
from servable_lora.training.integrations.llamafactory import callback_from, run_with_entry
from tests.support import pooling, saved, sglang, systems, tiny, tool_chats, vllm, zoo
from tests.support.adapters import save_adapter
from tests.support.chat_runs import EXCHANGES
from tests.support.docs import block_with
from tests.support.sampling import Sample

SPECIALS = {
    "qwen2": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "llama": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"],
}
QUICK = "max_steps=4 save_steps=2 learning_rate=1.0e-2 dataloader_pin_memory=false"
RUNS = {
    "qwen2": "qwen2_5_lora.yaml use_cpu=true bf16=false servable_lora.vllm=0.32",
    "qwen2-zero3": "qwen2_5_lora_zero3.yaml servable_lora.vllm=0.32",
    "llama": "llama3_lora.yaml use_cpu=true",
    "llama-zero3": "llama3_lora_zero3.yaml",
    "qwen2-dpo": "qwen2_5_lora.yaml use_cpu=true bf16=false stage=dpo dataset=pirate_preferences",
    "qwen2-dpo-zero3": "qwen2_5_lora_zero3.yaml stage=dpo dataset=pirate_preferences",
}
REWARD_RUNS = {
    "qwen2-rm": "qwen2_5_lora.yaml use_cpu=true bf16=false stage=rm dataset=pirate_preferences",
    "qwen2-rm-zero3": "qwen2_5_lora_zero3.yaml stage=rm dataset=pirate_preferences servable_lora.vllm=0.32",
}
SECOND_STAGE = f"{RUNS['qwen2-dpo']} servable_lora.vllm=0.32 lora_rank=4 create_new_adapter=true adapter_name_or_path"


def start(words, folder, **variables):
    python = systems.python_of("llamafactory")
    imported_from = [f"{systems.ROOT}/tests/support/llamafactory_site", str(systems.ROOT)]
    if "PYTHONPATH" in variables:
        imported_from.append(variables["PYTHONPATH"])
    variables |= {
        "PATH": f"{python.parent}:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(imported_from),
        "HF_DATASETS_CACHE": str(folder / "datasets"),
    }
    return systems.start([python.with_name(words[0]), *words[1:]], folder / "log", **variables)


def train(config, overrides, folder, *, succeeds=True, **variables):
    process = start(["llamafactory-cli", "train", config, *overrides], folder, **variables)
    systems.finish(process, folder / "log", succeeds=succeeds)
    return (folder / "log").read_text()


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        kind: tiny.save_base(tmp_path_factory.mktemp(kind), kind, specials=SPECIALS[kind], max_position_embeddings=2048)
        for kind in SPECIALS
    }


@pytest.fixture(scope="module")
def trained(bases, tmp_path_factory):
    """Runs one of `RUNS`, the first time that it is asked for."""
    root = tmp_path_factory.mktemp("llamafactory")

    def run(name):
        folder = root / name
        if not folder.exists():
            folder.mkdir()
            config, *overrides = (RUNS | REWARD_RUNS | {"qwen2-second": f"{SECOND_STAGE}={root}/qwen2/out"})[
                name
            ].split()
            overrides += [*QUICK.split(), f"model_name_or_path={bases[name[:5]]}", f"output_dir={folder}/out"]
            variables = {"LIVE_WEIGHTS": str(folder / "live.pt")}
            if "zero3" in name:
                overrides.append(f"servable_lora.export_dir={folder}/export")
                variables |= {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
            train(f"configs/llamafactory/{config}", overrides, folder, **variables)
        return folder

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", Sample(left_out="llama|dpo|qwen2$").cases(RUNS))
def test_the_entry_gives_verified_saves_of_the_trained_weights(trained, name):
    folder = trained(name)
    for place in ["out/checkpoint-4", "out", *(["export/latest"] if "zero3" in name else [])]:
        saved.assert_servable(folder / place, saved.as_saved(torch.load(folder / "live.pt")))
    assert (folder / "out/README.md").read_text().count("**servable**") == 1
    manifest = saved.manifest(folder / "out")
    assert (manifest["training"]["sharding"], manifest["training"]["world_size"]) == (
        ("zero3", 2) if "zero3" in name else ("none", 1)
    )
    assert manifest["target"]["vllm"] == ("0.32.0" if "vllm=" in RUNS[name] else "0.36.0")
    assert manifest["training"]["rows"]["result"] == "same"
    assert manifest["training"]["forward_pass"]["result"] == "same"
    prompt = manifest["prompt"]
    assert prompt["derived_because"] is None
    assert prompt["source"] == "llamafactory"
    assert prompt["stop_token"] == SPECIALS[name[:5]][2]
    assert prompt["flags"] == ["--chat-template", "--generation-config"]
    assert (folder / "log").read_text().count("is servable on vLLM") == 3


def export(base, adapter, folder, *words, succeeds=True):
    config = {"model_name_or_path": str(base), "adapter_name_or_path": str(adapter), "template": "qwen"}
    (folder / "export.yaml").write_text(json.dumps(config | {"export_dir": str(folder / "merged")}))
    systems.finish(
        start(["llamafactory-cli", "export", folder / "export.yaml", *words], folder), folder / "log", succeeds=succeeds
    )
    return (folder / "log").read_text()


@pytest.mark.sweep
def test_export_checks_its_own_result(trained, bases, tmp_path):
    """LLaMA-Factory saves the base model's chat template, although it has trained with its own."""
    adapter = trained("qwen2") / "out"
    log = export(bases["qwen2"], adapter, tmp_path)
    assert f"The export in {tmp_path}/merged is not servable. 100% of the fine-tune is kept" in log
    assert "smoke-other-prompt" in log

    for name in ("chat_template.jinja", "generation_config.json"):
        shutil.copy(adapter / "servable" / name, tmp_path / "merged")
    assert compare(adapter, tmp_path / "merged").verdict == "servable"


@pytest.mark.sweep
def test_an_export_that_has_lost_the_fine_tune_can_fail_the_command(bases, tmp_path):
    weak = save_adapter(bases["qwen2"], tmp_path / "weak", lora_alpha=0.01).path
    log = export(bases["qwen2"], weak, tmp_path, "servable_lora.on_failure=raise", succeeds=False)
    assert "smoke-parity" in log
    assert "Traceback" not in log
    assert (tmp_path / "merged/model.safetensors").exists()


@pytest.mark.sweep
@pytest.mark.slow
def test_vllm_reproduces_the_trained_model_and_its_prompt(trained, bases):
    checkpoint = trained("qwen2") / "out/checkpoint-4"
    manifest = saved.manifest(checkpoint)
    assert not manifest["prompt"]["saved_template_agrees"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases["qwen2"])
    assert tokenizer.decode(manifest["prompt"]["token_ids"][0]).endswith("two?<|im_end|>\n<|im_start|>assistant\n")

    argv = vllm.engine_command(verify(checkpoint).adapters[0].serve.argv)
    with vllm.engine([*argv, "--max-lora-rank", "64", "--max-model-len", "2048"], cwd=trained("qwen2")) as engine:
        served = {"qwen2": "checkpoint-4", "qwen2-zero3": engine.load(trained("qwen2-zero3") / "out/checkpoint-4")}
        for name, model_name in served.items():
            model = tiny.lora_model(bases["qwen2"], r=32, lora_alpha=64)
            model.load_state_dict(torch.load(trained(name) / "live.pt"))
            assert engine.error(model_name, tiny.log_probabilities(model)) < 1e-3
        assert manifest["prompt"]["unmatched"] == []
        for chat, ids in zip(CONVERSATIONS.values(), manifest["prompt"]["token_ids"], strict=True):
            assert tool_chats.served_prompt(engine, chat) == ids
        assert engine.stops_at("checkpoint-4", tokenizer.convert_tokens_to_ids("<|im_end|>"))
        assert not engine.stops_at("checkpoint-4", tokenizer.convert_tokens_to_ids("<|im_start|>"))


@pytest.mark.sweep
def test_vllm_reproduces_a_second_stage_that_is_joined_with_the_first(trained, bases):
    first = trained("qwen2") / "out"
    second = trained("qwen2-second") / "out"
    network = PeftModel.from_pretrained(tiny.load(bases["qwen2"]), first).merge_and_unload()
    want = tiny.log_probabilities(PeftModel.from_pretrained(network, second))

    argv = vllm.engine_command(verify(first).adapters[-1].serve.argv)
    with vllm.engine([*argv, "--max-lora-rank", "64", "--max-model-len", "2048"], cwd=trained("qwen2")) as engine:
        assert engine.error(engine.load(second / "servable/default"), want) < 0.05  # it merges in bfloat16
        (report,) = verify(second / "servable/default", smoke=engine.url).adapters
    assert report.verdict == "servable"
    assert report.evidence == "parity"
    assert report.repairs[0].name == "stack"


@pytest.mark.sweep
def test_two_ranks_export_to_a_bucket_and_deploy_the_best_checkpoint(trained, bases, bucket, tmp_path):
    def run(*entries, **options):
        words = [*QUICK.split(), f"model_name_or_path={bases['qwen2']}", f"output_dir={tmp_path}/pirate"]
        words += ["val_size=0.25", "eval_strategy=steps", "eval_steps=2", "metric_for_best_model=loss"]
        words += [f"servable_lora.{entry}" for entry in entries]
        ranks = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
        return train("configs/llamafactory/qwen2_5_lora_zero3.yaml", words, tmp_path, **ranks, **options)

    assert run("export_dir=s3://absent/run", succeeds=False).count("there is no bucket absent") >= 1
    assert not list(tmp_path.glob("pirate/checkpoint-*"))
    argv = verify(trained("qwen2") / "out").adapters[-1].serve.argv
    with vllm.engine(argv[: argv.index("--lora-modules")], cwd=tmp_path) as engine:
        log = run(f"export_dir={bucket}", f"deploy_to={engine.url}", LIVE_WEIGHTS=str(tmp_path / "live.pt"))
        assert f"Deployed {tmp_path}/pirate/checkpoint-4 as pirate" in log
        saved.assert_holds(Path(engine.adapters()["pirate"]), saved.as_saved(torch.load(tmp_path / "live.pt")))
        assert {(row.verdict, row.evidence) for row in audit(engine.url).adapters} == {("servable", "parity")}
    assert [(row.step, row.verdict) for row in verify(bucket).adapters] == [(2, "servable"), (4, "servable")]


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("name", REWARD_RUNS)
def test_a_reward_model_gets_a_copy_with_its_value_head(trained, name, tmp_path):
    folder = trained(name)
    live = {key.removeprefix("pretrained_model."): tensor for key, tensor in torch.load(folder / "live.pt").items()}
    head = {f"base_model.model.score.{leaf}": live[f"v_head.summary.{leaf}"] for leaf in ("weight", "bias")}
    for place in (folder / "out/checkpoint-4", folder / "out"):
        saved.assert_holds(place, saved.as_saved(live))
        saved.assert_servable(place / "servable/default", saved.as_saved(live) | head)
        assert saved.manifest(place)["probe"]["task"] == "classify"
    assert "Servable: 2 of 2 checkpoints" in (folder / "log").read_text()

    plain = shutil.copytree(folder / "out", tmp_path / "plain", ignore=shutil.ignore_patterns("servable*"))
    assert fix(plain, out=tmp_path / "fixed").verdict == "servable"
    saved.assert_holds(tmp_path / "fixed", saved.as_saved(live) | head)


@pytest.mark.sweep
def test_vllm_gives_the_scores_of_the_live_reward_model(trained):
    folders = [trained(name) / "out/servable/default" for name in REWARD_RUNS]
    for report in verify(folders, smoke=pooling.engine()).adapters:
        assert report.verdict == "servable"
        assert report.evidence == "parity"
        assert report.smoke.same_prompts is True
        print(report.smoke.parity.in_words())


@pytest.mark.sweep
@pytest.mark.slow
def test_a_mistyped_option_is_named_before_the_model_loads(tmp_path):
    overrides = ["model_name_or_path=/nowhere", "servable_lora.on_falure=stop"]
    log = train("configs/llamafactory/qwen2_5_lora.yaml", overrides, tmp_path, succeeds=False)
    assert "Did you mean 'on_failure'?" in log
    assert "Traceback" not in log


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("hook", ["1", "0"])
def test_without_the_entry_only_an_explicit_callback_acts(bases, tmp_path, hook):
    config = {
        "model_name_or_path": str(bases["qwen2"]),
        "template": "qwen",
        "dataset_dir": "configs/llamafactory/data",
        "dataset": "pirate",
        "do_train": True,
        "use_cpu": True,
        "max_steps": 1,
        "report_to": "none",
        "output_dir": str(tmp_path / "out"),
    }
    plain = "from llamafactory.train.tuner import run_exp; run_exp(args)"
    program = block_with("run_exp(", "python") if hook == "0" else plain
    code = f"import sys; args = {config}\n{program}\nprint('imported:', 'servable_lora' in sys.modules)"
    systems.finish(start(["python", "-c", code], tmp_path, SERVABLE_LORA_HOOK=hook), tmp_path / "log")
    assert f"imported: {hook == '0'}" in (tmp_path / "log").read_text()
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    assert (tmp_path / "out/servable_manifest.json").exists() == (hook == "0")


@pytest.mark.parametrize(
    ("key", "lora", "status", "advice"),
    [
        ("servable-lora", {}, 2, ["Did you mean 'servable_lora'?"]),
        ("servable_lora", None, 1, ["finetuning_type: lora", "servable_lora.preflight=warn"]),
        ("servable_lora", {"modules_to_save": ["lm_head"]}, 1, ["additional_target", "servable_lora.preflight=warn"]),
    ],
)
def test_the_command_line_gets_advice_in_the_config_s_words(base, tmp_path, capsys, key, lora, status, advice):
    def run_exp(config, callbacks):
        tiny.trainer(tiny.load(base) if lora is None else tiny.lora_model(base, **lora), tmp_path, callbacks).train()

    with pytest.raises(SystemExit, match=str(status)):
        run_with_entry(run_exp, {key: True}, None, from_command_line=True)
    said = capsys.readouterr().err
    assert [words for words in advice if words not in said] == []
    assert 'preflight="warn"' not in said


def test_values_as_yaml_gives_them():
    assert callback_from(False) is callback_from(None) is None
    callback = callback_from({"preflight": False, "vllm": 0.32})
    assert callback._run.options.preflight == "off"
    assert str(callback._run.options.engines.first_engine().version) == "0.32.0"


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("yes please", "true, false, or a mapping"),
        ({"exportdir": "x"}, "Did you mean 'export_dir'"),
        ({"on_failure": "rase"}, "Did you mean 'raise'"),
        ({"vllm": 0.30}, '"0.30"'),
        ({"vllm_args": ["--enable-lora"]}, "one string"),
        ({"export_dir": True}, "path of a folder"),
    ],
)
def test_a_bad_entry_gets_advice(entry, advice):
    with pytest.raises(UsageError, match=advice):
        callback_from(entry)


@pytest.fixture(scope="module")
def alpaca(tmp_path_factory):
    """A run with tools, and the rows that it trained on. Its base has a token that spans two pieces of the prompt."""
    folder = tmp_path_factory.mktemp("alpaca")
    base = tiny.save_base(folder / "base", merges=[("Ċ", "Ċ")], max_position_embeddings=2048)
    answer = tool_chats.say("assistant", tool_chats.LAST_ANSWER)
    rows = [
        {"messages": [*chat["messages"], answer], "tools": json.dumps(chat["tools"]) if "tools" in chat else ""}
        for chat in tool_chats.CHATS
    ]
    (folder / "rows.json").write_text(json.dumps([as_sharegpt(row) for row in rows]))
    entry = {
        "file_name": "rows.json",
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "tools": "tools"},
    }
    (folder / "dataset_info.json").write_text(json.dumps({"calls": entry}))
    config, *words = f"{RUNS['qwen2']} {QUICK} template=alpaca save_total_limit=1 cutoff_len=2048".split()
    words += [f"dataset_dir={folder}", "dataset=calls", f"tokenized_path={folder}/rows", f"model_name_or_path={base}"]
    log = train(f"configs/llamafactory/{config}", [*words, f"output_dir={folder}/out"], folder)
    return folder, log, list(datasets.load_from_disk(folder / "rows")["train"]["input_ids"])


def as_sharegpt(row):
    turns = []
    for message in row["messages"]:
        role = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}[message["role"]]
        if "tool_calls" in message:
            turns.append({"from": "function_call", "value": json.dumps([c["function"] for c in message["tool_calls"]])})
        elif turns and turns[-1]["from"] == role:  # as its converter for OpenAI's format joins results
            turns[-1]["value"] += f"\n</tool_response>\n<tool_response>\n{message['content']}"
        else:
            turns.append({"from": role, "value": message["content"]})
    return {"conversations": turns, "tools": row["tools"]}


@pytest.mark.sweep
@pytest.mark.slow
def test_the_last_lines_name_the_final_adapter_and_the_log_names_the_template(alpaca):
    folder, log, _ = alpaca
    assert log.rstrip().endswith(f"Serve it with: servable-lora serve {folder}/out")
    assert "Servable: 1 of 1 checkpoint." in log
    assert log.count("Serve it with") == 1
    assert "LLaMA-Factory's template alpaca" in log


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("engine_name", ["vllm", "sglang"])
def test_the_printed_command_gives_the_rows_of_alpaca_with_tools(alpaca, request, engine_name):
    folder, _, rows = alpaca
    version = {"vllm": vllm.VERSION, "sglang": sglang.VERSION}[engine_name]
    report = verify(folder / "out", **{engine_name: version}).adapters[-1]
    assert report.request.route == "/v1/chat/completions"
    serve = vllm.engine if engine_name == "vllm" else request.getfixturevalue("sglang_servers")
    with serve(report.serve.argv, folder) as engine:
        tool_chats.assert_prompts_are_the_rows(
            engine, rows, transformers.AutoTokenizer.from_pretrained(folder / "base")
        )


@pytest.mark.sweep
@pytest.mark.slow
def test_that_template_is_not_enough_without_its_tokenizer(alpaca):
    out = alpaca[0] / "out"
    flags = f"--enable-lora --max-lora-rank 32 --chat-template {out}/servable/chat_template.jinja"
    assert verify(out, vllm_args=flags).verdict == "unservable"
    assert verify(out, vllm_args=f"{flags} --tokenizer {out}/servable").verdict == "servable"


def save_vision_base(folder):
    """A tiny Qwen2.5-VL. Its processor is written as files, since making one needs torchvision."""
    specials = [*SPECIALS["qwen2"], "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    size = tiny.save_tokenizer(folder, specials)
    ids = dict(zip(["vision_start", "vision_end", "image", "video"], range(size - 4, size), strict=True))
    text, rest = zoo.MULTIMODAL["qwen2_5_vl"]
    text = tiny.SETTINGS | text | {"vocab_size": size, "max_position_embeddings": 2048}
    token_ids = {f"{name}_token_id": number for name, number in ids.items()}
    config = transformers.AutoConfig.for_model("qwen2_5_vl", text_config=text, **rest, **token_ids)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)

    processor = {"processor_class": "Qwen2_5_VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(processor | {"min_pixels": 3136, "max_pixels": 1003520})
    )
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}"
        "{% if loop.first and m.role != 'system' %}"
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
        "<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return folder


@pytest.mark.sweep
def test_image_max_pixels_reaches_the_server(tmp_path):
    base = save_vision_base(tmp_path / "base")
    PIL.Image.new("RGB", (640, 480)).save(tmp_path / "picture.png")
    rows = []
    for question, answer in EXCHANGES.items():
        turns = [{"from": "human", "value": f"<image>{question}"}, {"from": "gpt", "value": answer}]
        rows.append({"conversations": turns, "images": [f"{tmp_path}/picture.png"]})
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    entry = {
        "file_name": "rows.json",
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "images"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"pictures": entry}))

    (tmp_path / "borrowed").mkdir()
    for package in systems.python_of("vllm").parents[1].glob("lib/*/site-packages/torchvision*"):
        (tmp_path / "borrowed" / package.name).symlink_to(package)
    config, *words = f"{RUNS['qwen2']} {QUICK} template=qwen2_vl image_max_pixels=262144 cutoff_len=1024".split()
    words += [
        f"dataset_dir={tmp_path}",
        "dataset=pictures",
        f"tokenized_path={tmp_path}/rows",
        f"model_name_or_path={base}",
    ]
    train(
        f"configs/llamafactory/{config}",
        [*words, f"output_dir={tmp_path}/out"],
        tmp_path,
        PYTHONPATH=f"{tmp_path}/borrowed",
    )

    report = verify(tmp_path / "out").adapters[-1]
    assert report.verdict == "servable", report.findings
    assert saved.manifest(tmp_path / "out")["training"]["images"]["processor_arguments"]["max_pixels"] == 262144
    image_token = transformers.AutoConfig.from_pretrained(base).image_token_id
    trained = datasets.load_from_disk(tmp_path / "rows")["train"][0]["input_ids"].count(image_token)

    encoded = base64.b64encode((tmp_path / "picture.png").read_bytes()).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    flags = ["--max-model-len", "1024", "--max-num-batched-tokens", "1024", "--limit-mm-per-prompt", '{"video": 0}']
    with vllm.engine([*report.serve.argv, *flags], tmp_path) as engine:
        served = engine.prompt("out", [{"role": "user", "content": [image]}]).count(image_token)
    assert served == pytest.approx(trained, rel=0.1)
    print(trained, served)
