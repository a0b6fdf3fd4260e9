"""Real runs that write each kind of manifest. `python -m tests.support.released_runs FOLDER` pins a release's."""

import sys
import tempfile
from pathlib import Path

import transformers
import trl
from datasets import Dataset

from servable_lora import ServableLoRA, Smoke, fix
from tests.support import systems, tiny

MANIFEST = "servable_manifest.json"
ROWS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in [("Name a colour.", "Blue."), ("Count to two", "One, two"), ("Is ice cold?", "Yes")]
]


def train(base, output, lora, **options):
    trainer = trl.SFTTrainer(
        model=tiny.load(base),
        args=trl.SFTConfig(**tiny.settings(output, use_cpu=True, bf16=False, save_strategy="no")),
        train_dataset=Dataset.from_list(ROWS),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        peft_config=lora,
        callbacks=[ServableLoRA(**options)],
    )
    trainer.train()
    trainer.save_model()
    return output


def write_all(scratch):
    """Return the folder that has each kind of manifest."""
    base = tiny.save_base(scratch / "tiny")
    smoke = Smoke("engine", python=str(systems.python_of("vllm")))
    plain = train(base, scratch / "plain", tiny.lora_config())
    converted = train(base, scratch / "converted", tiny.lora_config(init_lora_weights="pissa"), sglang="1.0.1")
    fix(plain, out=scratch / "merged", merge=True)
    return {
        "plain": plain,
        "converted": converted,
        "merged": scratch / "merged",
        "smoke": train(
            base, scratch / "smoke", tiny.lora_config(), smoke=smoke, vllm_args="--enable-lora --dtype float32"
        ),
        "unservable": train(base, scratch / "unservable", tiny.lora_config(use_dora=True), preflight="warn"),
    }


def main(destination):
    with tempfile.TemporaryDirectory() as scratch:
        for kind, folder in write_all(Path(scratch)).items():
            text = (folder / MANIFEST).read_text()
            Path(destination, f"manifest-1-{kind}.json").write_text(text.replace(scratch, "/models"))


if __name__ == "__main__":
    main(sys.argv[1])
