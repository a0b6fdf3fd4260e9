"""Runs in a framework's own environment, and writes which conversations stay unmatched for each of its templates."""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

from servable_lora.training.own_templates import LlamaFactoryTemplate, SwiftTemplate
from servable_lora.training.trained_prompt import Renderer, record


def of_llamafactory(base):
    from llamafactory.data.template import TEMPLATES, get_template_and_fix_tokenizer
    from llamafactory.hparams import DataArguments

    for name in TEMPLATES:
        tokenizer = AutoTokenizer.from_pretrained(base)
        template = get_template_and_fix_tokenizer(tokenizer, DataArguments(template=name))
        yield name, tokenizer, LlamaFactoryTemplate(template, tokenizer)


def of_swift(base):
    from swift.agent_template import agent_template_map
    from swift.model import get_processor
    from swift.template import get_template

    tokenizer = get_processor(base, model_type="llama", use_hf=True)
    for name in agent_template_map:
        yield name, tokenizer, SwiftTemplate(get_template(tokenizer, template_type="qwen2_5", agent_template=name))


if __name__ == "__main__":
    framework, base, out = sys.argv[1:]
    unmatched = {}
    for name, tokenizer, own in {"llamafactory": of_llamafactory, "swift": of_swift}[framework](base):
        renderer = Renderer(tokenizer, tokenizer.chat_template, tokenizer.chat_template, {}, own)
        unmatched[name] = record(renderer, Path(base), [])[0].unmatched
    Path(out).write_text(json.dumps(unmatched))
