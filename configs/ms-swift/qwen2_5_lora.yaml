# From the repository's root: swift sft configs/ms-swift/qwen2_5_lora.yaml
external_plugins: configs/ms-swift/servable.py
callbacks: servable_lora

model: Qwen/Qwen2.5-7B-Instruct
model_type: qwen2
template: qwen2_5
use_hf: true

tuner_type: lora
lora_rank: 32
lora_alpha: 64
target_modules: all-linear

dataset: configs/data/pirate.jsonl
max_length: 1024

output_dir: runs/qwen2_5_swift
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-4
num_train_epochs: 10
save_steps: 10
save_total_limit: 2
report_to: none
