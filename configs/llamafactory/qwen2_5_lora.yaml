# From the repository's root: llamafactory-cli train configs/llamafactory/qwen2_5_lora.yaml
servable_lora: true

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
template: qwen

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 32
lora_target: all

dataset_dir: configs/llamafactory/data
dataset: pirate
cutoff_len: 1024

output_dir: runs/qwen2_5_lora
per_device_train_batch_size: 2
learning_rate: 1.0e-4
num_train_epochs: 10
bf16: true
logging_steps: 5
save_steps: 10
save_total_limit: 2
report_to: none
