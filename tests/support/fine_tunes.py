"""Real fine-tunes of a small real model."""

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig

from examples.train_sft import ANSWERS
from servable_lora import ServableLoRA

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRONG = 1e-3
WEAK = 5e-6
ROWS = [
    {
        "prompt": [{"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": f"Arr! {answer}, matey!"}],
    }
    for question, answer in ANSWERS.items()
]


def train(base, out, learning_rate, rank=16, steps=30):
    settings = {"max_steps": steps, "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": "none"}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
        train_dataset=Dataset.from_list(ROWS),
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=trl.SFTConfig(output_dir=str(out), learning_rate=learning_rate, **settings),
        callbacks=[ServableLoRA()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model()
    return out
