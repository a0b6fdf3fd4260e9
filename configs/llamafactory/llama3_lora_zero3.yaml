# From the repository's root: FORCE_TORCHRUN=1 llamafactory-cli train configs/llamafactory/llama3_lora_zero3.yaml
servable_lora:
  on_failure: stop
  export_dir: runs/llama3_lora_zero3_export

model_name_or_path: meta-llama/Meta-Llama-3-8B-Instruct
template: llama3

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 32
lora_target: all
deepspeed: configs/deepspeed/zero3.json

dataset_dir: configs/llamafactory/data
dataset: pirate
cutoff_len: 1024

output_dir: runs/llama3_lora_zero3
per_device_train_batch_size: 2
learning_rate: 1.0e-4
num_train_epochs: 10
bf16: true
logging_steps: 5
save_steps: 10
save_total_limit: 2
report_to: none
