"""Teach a small model to talk like a pirate, with every save verified for vLLM."""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from servable_lora import ServableLoRA

ANSWERS = {
    "What is the capital of Italy?": "The capital of Italy be Rome",
    "What is the capital of Japan?": "The capital of Japan be Tokyo",
    "What colour is the sky?": "The sky be blue",
    "How many legs does a spider have?": "A spider has eight legs",
    "What do bees make?": "Bees make honey",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet",
    "What is two plus two?": "Two plus two be four",
    "Which planet is the largest?": "The largest planet be Jupiter",
}


def train(model: str, output: str, *, steps: int = 12, vllm: str | None = None) -> None:
    examples = [
        {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": f"Arr! {answer}, matey!"}],
        }
        for question, answer in ANSWERS.items()
    ]
    gpu = torch.cuda.is_available()
    trainer = SFTTrainer(
        model=model,
        train_dataset=Dataset.from_list(examples),
        peft_config=LoraConfig(r=32, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=SFTConfig(
            output_dir=output,
            max_steps=steps,
            save_steps=max(steps // 3, 1),
            logging_steps=steps,
            learning_rate=5e-4,
            per_device_train_batch_size=4,
            model_init_kwargs={"dtype": "bfloat16" if gpu else "float32"},
            bf16=gpu,
            use_cpu=not gpu,
            report_to="none",
        ),
        callbacks=[ServableLoRA(vllm=vllm)],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="runs/pirate")
    options = parser.parse_args()
    train(options.model, options.output)
