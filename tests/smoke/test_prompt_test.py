import pytest
import transformers

from servable_lora import ServableLoRA, Smoke
from tests.support import saved, systems, tiny
from tests.support.adapters import Folder

pytestmark = pytest.mark.slow

WITH_TOOLS_AND_REASONING = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}\n{{ m.reasoning_content }}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def checkpoint(base, output, loading=None, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = WITH_TOOLS_AND_REASONING
    model = tiny.get_peft_model(tiny.load(base, **loading or {}), tiny.lora_config())
    tiny.trainer(model, output, [ServableLoRA(**options)], tokenizer, max_steps=2).train()
    return Folder(output / "checkpoint-2")


@pytest.mark.sweep
def test_a_server_with_the_printed_flags_has_the_prompts_and_the_rope_scaling_of_training(base, tmp_path):
    chats = [[{"role": "user", "content": "Grüße"}]]
    smoke = Smoke("engine", python=systems.python_of("vllm"))
    folder = checkpoint(base, tmp_path, {"rope_parameters": dict(tiny.YARN)}, chats=chats, smoke=smoke)
    result = saved.manifest(folder.path)["smoke"]
    assert result["outcome"] == "passed", result
    assert result["evidence"] == "parity", result
    assert result["same_prompts"] is True, result


def test_a_running_server_with_another_template(base, engine, tmp_path):
    report = checkpoint(base, tmp_path).report(smoke=engine.url)
    assert report.verdict == "unservable"
    assert report.findings[0].rule == "smoke-other-prompt"
    assert "for tools, a reasoning turn, several tools." in report.findings[0].message
