"""A real run of each trainer on its ready-made config, and then parity on real engines."""

import json
import os
import re

import datasets
import pytest
import torch
import transformers
import yaml
from peft import PeftModel

from examples.cpu_vllm import free_port
from servable_lora import fix, verify
from tests.support import adapters, hub, saved, sglang, systems, tiny, tool_chats, vllm
from tests.support.chat_runs import EXCHANGES, user

pytestmark = pytest.mark.sweep

QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "WANDB_MODE": "disabled"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its own template is not ChatML, and it does not stop at <|im_end|>."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return tiny.save_base(tmp_path_factory.mktemp("qwen"), "qwen2", specials=specials, max_position_embeddings=4096)


def run(environment, words, folder, *, succeeds=True, **variables):
    python = systems.python_of(environment)
    variables |= QUIET | {
        "PATH": f"{python.parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{systems.ROOT}/tests/support/llamafactory_site:{systems.ROOT}",
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "MODELSCOPE_CACHE": str(folder / "modelscope"),
        "UNSLOTH_COMPILE_LOCATION": str(folder / "unsloth"),
        "MASTER_PORT": str(free_port()),
    }
    process = systems.start([python.with_name(words[0]), *words[1:]], folder / "log", **variables)
    systems.finish(process, folder / "log", succeeds=succeeds)
    return (folder / "log").read_text()


def config_like(name, folder, **changes):
    (folder / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load((systems.ROOT / name).read_text()) | changes))
    return folder / "config.yaml"


def assert_served_as_trained(folder, sglang_servers, monkeypatch, cwd):
    """By the printed commands. The smoke test compares the recorded log-probabilities and prompts."""
    training = saved.manifest(folder)["training"]
    assert training["rows"]["result"] == "same"
    assert training["forward_pass"]["result"] == "same"
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", sglang.ADMIN_KEY)
    prompt = saved.manifest(folder)["prompt"]
    assert prompt["token_ids"][0]
    for engine, serve in {"vllm": vllm.engine, "sglang": sglang_servers}.items():
        version = {"vllm": vllm.VERSION, "sglang": sglang.VERSION}[engine]
        argv = vllm.engine_command(verify(folder, **{engine: version}).adapters[-1].serve.argv)
        with serve(argv, cwd) as server:
            row = verify(folder, smoke=server.url).adapters[-1]
            assert row.engine == engine, row
            assert row.verdict == "servable", row
            assert row.evidence == "parity", row
            assert row.smoke.same_prompts is True, row
            (name,) = server.adapters()
            assert server.stops_at(name, prompt["stop_token_id"])


def trained_prompt(folder, base):
    return transformers.AutoTokenizer.from_pretrained(base).decode(saved.manifest(folder)["prompt"]["token_ids"][0])


def axolotl_config(qwen, folder, **changes):
    quick = {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "warmup_steps": 0, "sequence_len": 128}
    on_a_cpu = {"bf16": False, "optimizer": "adamw_torch", "dataloader_pin_memory": False, "dataset_num_proc": 1}
    on_a_cpu |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
    places = {"base_model": str(qwen), "output_dir": f"{folder}/out", "dataset_prepared_path": f"{folder}/prepared"}
    return config_like("configs/axolotl/qwen2_5_lora.yaml", folder, **quick | on_a_cpu | places | changes)


def test_axolotl(qwen, tmp_path, sglang_servers, monkeypatch):
    config = axolotl_config(qwen, tmp_path, servable_lora={"vllm": "0.32", "export_dir": f"{tmp_path}/export"})
    log = run(
        "axolotl", ["axolotl", "train", config, "--launcher", "python"], tmp_path, LIVE_WEIGHTS=f"{tmp_path}/live"
    )
    for place in ["out/checkpoint-2", "out", "export/latest"]:
        saved.assert_servable(tmp_path / place, saved.as_saved(torch.load(tmp_path / "live")))
    assert log.count("is servable on vLLM 0.32") == 3
    assert trained_prompt(tmp_path / "out", qwen).endswith("two?<|im_end|>\n<|im_start|>assistant\n")
    assert_served_as_trained(tmp_path / "out", sglang_servers, monkeypatch, tmp_path)


def test_axolotl_s_own_writer_for_fsdp2_is_verified_too(qwen, tmp_path):
    code = (
        "import sys, axolotl.train as t; from axolotl.cli.train import do_cli;"
        "from axolotl.integrations.expert_parallel.shard import save_fsdp2_lora_adapter as write;"
        "t.save_trained_model = lambda cfg, trainer, model: write(model, cfg.output_dir); do_cli(sys.argv[1])"
    )
    config = axolotl_config(qwen, tmp_path, chat_template="qwen3", chat_template_kwargs={"enable_thinking": False})
    run("axolotl", ["python", "-c", code, config], tmp_path, LIVE_WEIGHTS=f"{tmp_path}/live")
    assert trained_prompt(tmp_path / "out", qwen).endswith("assistant\n<think>\n\n</think>\n\n")
    saved.assert_servable(tmp_path / "out", saved.as_saved(torch.load(tmp_path / "live")))
    assert saved.manifest(tmp_path / "out")["probe"]


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"servable_lora": {"smok": "engine"}}, "Did you mean 'smoke'?"),
        ({"peft_use_dora": True}, "preflight: warn"),
        ({"relora": True}, "whole model"),
    ],
)
def test_axolotl_stops_before_the_first_step(qwen, tmp_path, changes, advice):
    words = ["axolotl", "train", axolotl_config(qwen, tmp_path, **changes), "--launcher", "python"]
    log = run("axolotl", words, tmp_path, succeeds=False)
    assert advice in log
    assert "Traceback" not in log
    assert not (tmp_path / "out/checkpoint-1").exists()


def swift_config(qwen, tmp_path, **changes):
    quick = {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "warmup_ratio": 0, "add_version": False}
    on_a_cpu = {"torch_dtype": "float32", "bf16": False, "fp16": False, "use_cpu": True, "dataloader_num_workers": 0}
    places = {"model": str(qwen), "output_dir": f"{tmp_path}/out"}
    return config_like("configs/ms-swift/qwen2_5_lora.yaml", tmp_path, **quick | on_a_cpu | places | changes)


def test_swift_s_copy_of_the_initial_adapter_is_not_passed(qwen, tmp_path):
    run("swift", ["swift", "sft", swift_config(qwen, tmp_path, init_weights="pissa", lora_rank=4)], tmp_path)
    assert not (tmp_path / "out/initial_model/servable_manifest.json").exists()
    assert verify(tmp_path / "out/initial_model").verdict == "unservable"
    assert verify(tmp_path / "out").verdict == "servable"


def test_swift(qwen, tmp_path, sglang_servers, monkeypatch):
    run("swift", ["swift", "sft", swift_config(qwen, tmp_path)], tmp_path, LIVE_WEIGHTS=f"{tmp_path}/live")
    folder = tmp_path / "out/checkpoint-2"
    saved.assert_servable(folder, saved.as_saved(torch.load(tmp_path / "live")))
    assert not (folder / "tokenizer.json").exists()
    prompt = saved.manifest(folder)["prompt"]
    assert prompt["source"] == "ms-swift"
    assert prompt["flags"] == ["--chat-template", "--generation-config"]
    assert trained_prompt(folder, qwen).startswith("<|im_start|>system\nYou are Qwen")
    assert trained_prompt(folder, qwen).endswith("two?<|im_end|>\n<|im_start|>assistant\n")
    assert_served_as_trained(folder, sglang_servers, monkeypatch, tmp_path)


@pytest.mark.parametrize("agent_template", ["hermes", "react_en"])
def test_swift_s_tools_are_served_as_they_were_trained(qwen, tmp_path, agent_template):
    def as_swift_s(chat):
        messages = []
        for message in [*chat["messages"], tool_chats.say("assistant", tool_chats.LAST_ANSWER)]:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
            messages += [tool_chats.say("tool_call", call) for call in calls]
            messages += [] if calls else [tool_chats.say(message["role"], message["content"])]
        return {"messages": messages, "tools": json.dumps(chat["tools"]) if "tools" in chat else None}

    (tmp_path / "rows.json").write_text(json.dumps(list(map(as_swift_s, tool_chats.CHATS))))
    (tmp_path / "rows.py").write_text(
        "import json, servable_lora, swift.trainers as t\n"
        "servable_lora.register_with_swift()\n"
        "train = t.Seq2SeqTrainer.train\n"
        "def noting(self, *args, **options):\n"
        "    rows = [self.train_dataset[n]['input_ids'] for n in range(len(self.train_dataset))]\n"
        f"    json.dump(rows, open('{tmp_path}/ids.json', 'w'))\n"
        "    return train(self, *args, **options)\n"
        "t.Seq2SeqTrainer.train = noting\n"
    )
    data = {
        "dataset": [f"{tmp_path}/rows.json"],
        "dataset_shuffle": False,
        "split_dataset_ratio": 0,
        "max_length": 4096,
    }
    config = swift_config(
        qwen, tmp_path, agent_template=agent_template, external_plugins=[f"{tmp_path}/rows.py"], **data
    )
    run("swift", ["swift", "sft", config], tmp_path)
    with vllm.engine(vllm.engine_command(verify(tmp_path / "out").adapters[-1].serve.argv), tmp_path) as engine:
        rows = json.loads((tmp_path / "ids.json").read_text())
        tool_chats.assert_prompts_are_the_rows(engine, rows, transformers.AutoTokenizer.from_pretrained(qwen))


@pytest.mark.parametrize(
    ("framework", "least", "without_tools"),
    [
        ("llamafactory", 100, "gemma4 gemma4n"),
        ("swift", 30, "deepseek_v4 deepseek_v41 gemma4 kimi_k25 kimi_k3 minimax_m3 qwen3_coder seed_oss"),
    ],
)
def test_every_template_of_a_framework_gets_one_for_the_server(tmp_path, framework, least, without_tools):
    base = hub.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    script = "tests/training/integrations/every_template.py"
    run(framework, ["python", script, framework, base, tmp_path / "unmatched.json"], tmp_path)
    found = json.loads((tmp_path / "unmatched.json").read_text())
    assert len(found) > least
    unmatched = {name: kinds for name, kinds in found.items() if kinds}
    assert unmatched == dict.fromkeys(without_tools.split(), ["tools", "several tools"])  # noqa: RUF024


def axolotl_on(kind, qwen, folder):
    rows = [
        {"instruction": question, "input": "", "output": answer, "text": answer}
        for question, answer in EXCHANGES.items()
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = axolotl_config(qwen, folder, datasets=[{"path": f"{folder}/rows.jsonl", "type": kind}], sequence_len=512)
    run("axolotl", ["axolotl", "train", config, "--launcher", "python"], folder)
    return verify(folder / "out", vllm=vllm.VERSION).adapters[-1]


def test_axolotl_s_plain_text_gets_the_completions_route(qwen, tmp_path):
    report = axolotl_on("completion", qwen, tmp_path)
    assert report.verdict == "servable"
    assert report.request.route == "/v1/completions"


def test_axolotl_s_alpaca_prompts_get_a_template(qwen, tmp_path):
    report = axolotl_on("alpaca", qwen, tmp_path)
    (prepared,) = tmp_path.glob("prepared/*/state.json")
    rows = datasets.load_from_disk(prepared.parent)
    trained = [row["input_ids"][: row["labels"].count(-100)] for row in rows]
    with vllm.engine([*report.serve.argv, "--max-model-len", "512"], tmp_path) as engine:
        served = [engine.prompt("out", [user(question)]) for question in EXCHANGES]
    assert sorted(served) == sorted(trained)


def test_unsloth_s_conversion_of_lora_ga(base, engine, tmp_path):
    script = (systems.ROOT / "configs/unsloth/train.py").read_text()
    gradients = (
        "import peft, torch\n"
        "from tests.support import tiny\n"
        "def step():\n"
        "    ids = torch.tensor([tiny.PROBE])\n"
        "    model(input_ids=ids, labels=ids).loss.backward()\n"
        "layers = [f'{name}_proj' for name in 'q k v o gate up down'.split()]\n"
        "settings = peft.LoraConfig(r=8, target_modules=layers, lora_ga_config=peft.LoraGAConfig())\n"
        "peft.preprocess_loraga(model.float().requires_grad_(True), settings, step)\n"
        "model = FastLanguageModel.get_peft_model(model, r=8, lora_alpha=8, init_lora_weights='lora_ga', "
        "lora_ga_config=settings.lora_ga_config)\n"
    )
    script = re.sub(r"model = FastLanguageModel.get_peft_model.*\n", gradients, script)
    script = script.replace("warmup_steps=0", "bf16=False")
    script += f"torch.save(tiny.log_probabilities(model), '{tmp_path}/live.pt')\n"
    run("unsloth", ["python", "-c", script, base, tmp_path / "out", 2], tmp_path)
    assert adapters.Folder(tmp_path / "out").config["r"] == 16
    assert [row.verdict for row in verify(tmp_path / "out").adapters] == ["servable"] * 2
    assert engine.error(engine.load(tmp_path / "out"), torch.load(tmp_path / "live.pt")) < 0.01


def test_unsloth(base, tmp_path, sglang_servers, monkeypatch):
    run("unsloth", ["python", "configs/unsloth/train.py", base, tmp_path / "out", 2], tmp_path)
    saved.assert_servable(tmp_path / "out", adapters.Folder(tmp_path / "out/checkpoint-2").tensors)
    assert "unsloth" in saved.manifest(tmp_path / "out")["libraries"]
    assert_served_as_trained(tmp_path / "out", sglang_servers, monkeypatch, tmp_path)


def test_the_model_named_for_a_4_bit_copy_is_one_that_unsloth_lists(adapter, tmp_path):
    (mapper,) = systems.python_of("unsloth").parents[1].glob("lib/*/site-packages/unsloth/models/mapper.py")
    exec(mapper.read_text(), found := {})
    copies = {copy: names for copy, names in found["__INT_TO_FLOAT_MAPPER"].items() if copy.endswith("-bnb-4bit")}
    right = 0
    for copy, names in copies.items():
        findings = adapter.configure(base_model_name_or_path=copy).report().findings
        (remedy,) = (finding.remedy for finding in findings if finding.rule == "four-bit-base")
        right += remedy.partition("--base ")[2].partition(",")[0].lower() in str(names).lower()
    print(f"{right} of {len(copies)}")
    assert right > 0.9 * len(copies) > 100


@pytest.mark.parametrize("ranks", [1, 2])
def test_llamafactory_v1(qwen, tmp_path, sglang_servers, monkeypatch, ranks):
    words = ["llamafactory-cli", "sft", "configs/llamafactory/qwen2_5_lora_v1.yaml", f"model={qwen}", "bf16=false"]
    words += [f"output_dir={tmp_path}/out", "max_steps=2", "save_steps=1", "learning_rate=1.0e-2", "batching_workers=0"]
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"} if ranks == 2 else {}
    log = run("llamafactory", [*words, "servable_lora.vllm=0.32"], tmp_path, USE_V1="1", **launch)
    assert log.count("is servable on vLLM 0.32") == 3, log[-3000:]
    saved.assert_servable(tmp_path / "out", adapters.Folder(tmp_path / "out/checkpoint-2/model").tensors)
    assert saved.manifest(tmp_path / "out")["training"]["world_size"] == ranks
    assert [row.verdict for row in verify(tmp_path / "out").adapters] == ["servable"] * 3
    assert trained_prompt(tmp_path / "out", qwen).endswith("two?<|im_end|>\n<|im_start|>assistant\n")
    if ranks == 1:
        assert_served_as_trained(tmp_path / "out", sglang_servers, monkeypatch, tmp_path)


def test_llamafactory_v1_rotates_only_after_a_good_checkpoint(qwen, tmp_path):
    code = """if True:
        import itertools, torch, llamafactory.cli
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def diverge(optimizer, *_, steps=itertools.count(1)):
            if next(steps) == 3:
                optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)

        register_optimizer_step_post_hook(diverge)
        llamafactory.cli.main()"""
    words = ["python", "-c", code, "sft", "configs/llamafactory/qwen2_5_lora_v1.yaml", f"model={qwen}", "bf16=false"]
    words += [f"output_dir={tmp_path}/out", "max_steps=5", "save_steps=1", "save_total_limit=1", "batching_workers=0"]
    run("llamafactory", [*words, "servable_lora.on_failure=stop"], tmp_path, USE_V1="1")
    checkpoints = sorted((tmp_path / "out").glob("checkpoint-*"))
    assert [(each.name[-1], verify(each).verdict) for each in checkpoints] == [("2", "servable"), ("3", "unservable")]


def test_llamafactory_s_flag_and_its_export(qwen, tmp_path):
    flags = f"""--model_name_or_path {qwen} --template qwen --do_train --use_cpu --servable_lora True --max_steps 2
        --dataset_dir configs/llamafactory/data --dataset pirate --report_to none --learning_rate 1e-2
        --servable_lora.vllm 0.30 --output_dir {tmp_path}/out"""
    run("llamafactory", ["llamafactory-cli", "train", *flags.split()], tmp_path, LIVE_WEIGHTS=f"{tmp_path}/live")
    saved.assert_servable(tmp_path / "out", saved.as_saved(torch.load(tmp_path / "live")))
    assert saved.manifest(tmp_path / "out")["target"]["vllm"] == "0.30.0"

    model = {"model_name_or_path": str(qwen), "adapter_name_or_path": f"{tmp_path}/out", "template": "qwen"}
    (config := tmp_path / "export.yaml").write_text(
        yaml.safe_dump(model | {"servable_lora": True, "infer_dtype": "float32"})
    )
    assert "Welcome to the CLI" in run("llamafactory", ["llamafactory-cli", "chat", config], tmp_path, succeeds=False)
    run("llamafactory", ["llamafactory-cli", "export", config, f"export_dir={tmp_path}/whole"], tmp_path)
    (row,) = verify(tmp_path / "whole", vllm=vllm.VERSION).adapters
    assert row.verdict == "servable"
    assert [finding.rule for finding in row.findings] == ["whole-model"]
    trained = tiny.log_probabilities(PeftModel.from_pretrained(tiny.load(qwen), tmp_path / "out"))
    with vllm.engine(row.serve.argv, tmp_path) as engine:
        served = engine.log_probabilities(engine.base)
        untrained = tiny.log_probabilities(tiny.load(qwen))
    assert (served - trained).norm() < 0.05 * (trained - untrained).norm()  # it merges in the base model's bfloat16


def test_what_verl_s_model_merger_writes(base, tmp_path, engine):
    """The checkpoint has the files of verl's FSDP worker, for one rank."""
    model = adapters.as_if_trained(tiny.lora_model(base))
    actor = tmp_path / "actor"
    model.config.save_pretrained(actor / "huggingface")
    tiny.save_tokenizer(actor / "huggingface")
    torch.save(model.state_dict(), actor / "model_world_size_1_rank_0.pt")
    (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 1}))
    merge = ["python", "-m", "verl.model_merger", "merge", "--backend", "fsdp", "--local_dir", actor, "--target_dir"]
    run("rl", [*merge, tmp_path / "without alpha"], tmp_path)
    assert "zero-update" in adapters.Folder(tmp_path / "without alpha").outcome()

    (actor / "lora_train_meta.json").write_text(json.dumps({"r": 7, "lora_alpha": 14, "task_type": "CAUSAL_LM"}))
    run("rl", [*merge, out := tmp_path / "out"], tmp_path)
    assert adapters.Folder(out).outcome() == ("servable", "unmerged-model")
    assert verify(out).adapters[0].serve.argv[2] == str(out)
    trained = tiny.log_probabilities(model)
    assert engine.error(engine.load(out / "lora_adapter"), trained) < 0.02  # it rounds the adapter to bfloat16
    assert vllm.is_close(tiny.log_probabilities(tiny.load(out)), engine.log_probabilities(engine.base))
    assert fix(out, out=tmp_path / "merged", merge=True, dtype="float32").verdict == "servable"
    assert (tiny.log_probabilities(tiny.load(tmp_path / "merged")) - trained).abs().max() < 0.02


def test_what_openrlhf_writes_under_zero3(base, tmp_path, engine, sglang_servers):
    ranks = [*systems.torchrun("rl", 2)[1:], "-m", "tests.training.integrations.openrlhf_ranks", base, tmp_path]
    run("rl", ["python", *ranks], tmp_path)
    out = tmp_path / "out"
    trained = tiny.lora_model(base)
    assert [(out / name).exists() for name in ("adapter_model.bin", "config.json", adapters.WEIGHTS)] == [1, 1, 0]
    trained.load_state_dict(live := torch.load(tmp_path / "live"), strict=False)
    assert verify(out, vllm=vllm.VERSION, sglang=sglang.VERSION).verdict == "servable"
    assert engine.error(engine.load(out), tiny.log_probabilities(trained)) < 5e-3
    with sglang_servers(sglang.command(base)) as server:
        assert vllm.is_close(server.outcome(out), tiny.log_probabilities(trained))
    assert fix(out, out=tmp_path / "fixed").verdict == "servable"
    saved.assert_holds(tmp_path / "fixed", saved.as_saved(live))
