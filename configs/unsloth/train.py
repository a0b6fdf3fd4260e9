"""From the repository's root: python configs/unsloth/train.py [MODEL [OUTPUT_FOLDER [STEPS]]]"""

from unsloth import FastLanguageModel  # isort: skip - it has to patch the other libraries first

import sys

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

from servable_lora import ServableLoRA

name, output, steps = [*sys.argv[1:], *["Qwen/Qwen2.5-7B-Instruct", "runs/qwen2_5_unsloth", "40"][len(sys.argv) - 1 :]]

# With load_in_4bit=True, Unsloth trains on its own 4-bit copy of the model. docs/trainers.md says how to serve that.
model, tokenizer = FastLanguageModel.from_pretrained(name, max_seq_length=256, load_in_4bit=False)
model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32)
chats = load_dataset("json", data_files="configs/data/pirate.jsonl", split="train")
texts = chats.map(lambda row: {"text": tokenizer.apply_chat_template(row["messages"], tokenize=False)})

trainer = SFTTrainer(
    model=model,
    processing_class=tokenizer,
    train_dataset=texts.remove_columns("messages"),
    args=SFTConfig(output, max_steps=int(steps), learning_rate=1e-3, warmup_steps=0, save_steps=10, report_to="none"),
    callbacks=[ServableLoRA()],
)
trainer.train()
model.save_pretrained(output)
